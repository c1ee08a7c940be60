"""An evaluation's results, and their JSON form."""

import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import specdec
from specdec.decoder.loop import Decoder
from specdec.formats import Format
from specdec.hardware import dtype_name, hardware_name

FORMAT = Format("specdec-report", 1)


@dataclass(frozen=True)
class Result:
    """One drafter on one prompt source. Speeds are tokens a second without prefill, unless named end to end."""

    drafter: str
    prompts: str
    prompt_count: int
    batch_size: int
    draft_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    max_new_tokens: int
    repeats: int
    rounds: int
    accept_length: float
    acceptance_rate: float
    acceptance_by_position: list[float]
    accept_length_by_category: dict[str, float]
    tokens_per_second: float
    baseline_tokens_per_second: float
    speedup: float
    speedup_interval: list[float] | None
    """95%, over the timed calls; None if there was only one."""
    end_to_end_speedup: float
    identical_outputs: float | None
    """The share of greedy answers that equal the baseline's; None when sampling."""
    outputs: list[dict[str, list[int]]]


@dataclass
class Report:
    target: str
    environment: dict[str, Any]
    results: list[Result]
    training: dict[str, Any] | None = None

    def save(self, path: str | Path, outputs: bool = False) -> None:
        """Write JSON. With `outputs`, it includes the token ids of every prompt and answer."""
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        if not outputs:
            for result in fields["results"]:
                del result["outputs"]
        FORMAT.write(Path(path).expanduser(), fields)


def describe_environment(decoder: Decoder) -> dict[str, Any]:
    versions = {"specdec": specdec.__version__, "python": platform.python_version()}
    return {
        "hardware": hardware_name(decoder.target.device),
        "threads": torch.get_num_threads(),
        "versions": versions | {package: version(package) for package in ("torch", "transformers")},
        "dtype": dtype_name(decoder.target.dtype),
        "decode_mode": decoder.mode,
    }
