"""An evaluation's results, and their JSON form."""

import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from specdec import __version__
from specdec.engine.engine import Engine
from specdec.support.formats import Format
from specdec.support.hardware import dtype_name, hardware_name
from specdec.support.terminal import counted

FORMAT = Format("specdec-report", 1)
OWN_DECODER = "specdec"
"""Stands among the engines for serving with our own decoder, which runs every setting."""
Interval = list[float] | None
"""95%, by bootstrap; None if there was only one unit to resample."""


@dataclass(frozen=True)
class Group:
    """Some of a source's prompts."""

    prompt_count: int
    accept_length: float
    speedup: float | None


@dataclass(frozen=True)
class Sample:
    prompt: str
    category: str | None
    pieces: list[tuple[str, str | None]]
    """The answer's text, each piece with the drafter that proposed it, or None for the target."""


@dataclass(frozen=True)
class Result:
    """One drafter on one prompt source at one setting. Speeds leave prefill out, unless named end to end."""

    drafter: str
    prompts: str
    prompt_count: int
    batch_size: int
    largest_batch: int
    """Less than `batch_size` if there were too few prompts to fill it."""
    draft_tokens: int | str
    temperature: float
    top_k: int | None
    top_p: float | None
    draft_rule: str
    tree_nodes: int | None
    max_new_tokens: int
    repeats: int
    timings: int
    """How many paired timings the intervals of speed rest on."""
    exact: bool
    """False if the drafter's acceptance was set, so that the output is not the target's."""
    engines: dict[str, str | None]
    """For each engine, None if it can run this drafter and setting, and otherwise why not."""
    rounds: int
    accept_length: float
    accept_length_interval: Interval
    acceptance_rate: float
    acceptance_by_position: list[float]
    accept_length_by_category: dict[str, float]
    by_category: dict[str, Group]
    by_prompt_length: dict[str, Group]
    by_turn: dict[str, Group]
    rounds_by_proposer: dict[str, float]
    vocabulary_coverage: float | None
    tokens_per_second: float
    baseline_tokens_per_second: float
    speedup: float
    speedup_interval: Interval
    end_to_end_seconds: float
    baseline_end_to_end_seconds: float
    end_to_end_speedup: float
    end_to_end_interval: Interval
    latency: dict[str, dict[str, float]]
    baseline_latency: dict[str, dict[str, float]]
    peak_memory_bytes: int | None
    baseline_peak_memory_bytes: int | None
    draft_share: float
    verify_share: float
    identical_outputs: float | None
    """The share of greedy answers that equal the baseline's; None when sampling."""
    outputs: list[dict[str, list[int]]] = field(repr=False)
    samples: list[Sample] = field(repr=False)
    """For the page. The JSON form holds no text of a prompt or an answer."""

    @property
    def drafts(self) -> str:
        if self.tree_nodes:
            return f"a tree of {self.tree_nodes} to depth {self.draft_tokens}"
        return counted(self.draft_tokens, "draft")

    @property
    def sampling(self) -> str:
        return f"temperature {self.temperature:g}" if self.temperature else "greedy"


@dataclass(frozen=True)
class Comparison:
    """`drafter`'s decode speed over `other`'s, on the same batches."""

    drafter: str
    other: str
    prompts: str
    batch_size: int
    draft_tokens: int | str
    temperature: float
    ratio: float
    interval: Interval


@dataclass(frozen=True)
class Oracle:
    prompts: str
    prompt_count: int
    speedup_bound: float | None
    """Computed, not timed. None if no answer was the same under every drafter."""
    round_costs: dict[str, dict[int, float]]
    """The choices that it had: for each drafter and length, a round's measured cost in plain steps."""


@dataclass(frozen=True)
class Finding:
    drafter: str
    prompts: str
    kind: str
    message: str
    remedy: str


@dataclass(frozen=True)
class Verdict:
    """What to serve for one prompt source and temperature."""

    prompts: str
    temperature: float
    outcome: str
    """`pays`, `unclear`, `does not pay`, or `nothing to serve`, where the fields of a setting are None."""
    headline: str
    details: list[str]
    drafter: str | None = None
    draft_tokens: int | str | None = None
    batch_size: int | None = None
    end_to_end_speedup: float | None = None
    stops_paying_at: int | None = None
    """The first larger batch size at which that setting is not clearly faster, if one was measured."""


@dataclass(frozen=True)
class Drift:
    """A result beside its counterpart in an earlier report. Each pair is the old figure and the new."""

    drafter: str
    prompts: str
    batch_size: int
    draft_tokens: int | str
    temperature: float
    change: str
    """One of `lower`, `higher`, `within the noise`, `of unknown significance` or `not in the old report`."""
    accept_length: tuple[float, float] | None = None
    speedup: tuple[float, float] | None = None
    by_category: dict[str, tuple[float, float]] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)
    """What else changed between the two runs."""


@dataclass
class Report:
    target: str
    environment: dict[str, Any]
    results: list[Result]
    engines: list[str] = field(default_factory=list)
    """Those that the user serves with. Empty stands for any."""
    sources: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    """For each prompt source, the `skipped` and `cut` counts by reason."""
    verdicts: list[Verdict] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    oracle: list[Oracle] = field(default_factory=list)
    drift: list[Drift] | None = None
    served: list[dict[str, Any]] | None = None
    training: dict[str, Any] | None = None

    def save(self, path: str | Path, outputs: bool = False) -> None:
        """Write JSON. With `outputs`, it includes the token ids of every prompt and answer."""
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        for result in fields["results"]:
            for key in ("samples",) if outputs else ("samples", "outputs"):
                del result[key]
        FORMAT.write(Path(path).expanduser(), fields)

    def save_page(self, path: str | Path, metrics: str | Path | None = None) -> None:
        """Write one self-contained HTML page. `metrics` is a run's metrics.jsonl, for the training curves."""
        from specdec.report.page import write_page  # Slow to import, and it imports this module.

        write_page(self, Path(path).expanduser(), None if metrics is None else Path(metrics).expanduser())


def describe_environment(engine: Engine) -> dict[str, Any]:
    versions = {"specdec": __version__, "python": platform.python_version()}
    return {
        "hardware": hardware_name(engine.target.device),
        "threads": torch.get_num_threads(),
        "versions": versions | {package: version(package) for package in ("torch", "transformers")},
        "dtype": dtype_name(engine.target.dtype),
        "decode_mode": engine.mode,
    }
