"""An evaluation's results, and their JSON form."""

import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from specdec import __version__
from specdec.engine.engine import Engine
from specdec.errors import SpecdecError
from specdec.support.formats import Format
from specdec.support.hardware import dtype_name, hardware_name
from specdec.support.terminal import counted

FORMAT = Format("specdec-report", 1)
OWN_DECODER = "specdec"
"""Stands among the engines for serving with our own decoder, which runs every setting."""
OVERLAP, LOOPS = "overlap", "looping"
"""The kinds of finding that show an accept length to be flattered."""
Interval = list[float] | None
"""95%, by the jackknife; None if there were too few units."""


@dataclass(frozen=True)
class Group:
    """Some of a source's prompts."""

    prompt_count: int
    accept_length: float
    speedup: float | None


@dataclass(frozen=True)
class QuotedOutput:
    prompt: str
    category: str | None
    pieces: list[tuple[str, str | None]]
    """The answer's text, each piece with the drafter that proposed it, or None for the target."""


@dataclass(frozen=True, kw_only=True)
class AcceptanceResult:
    """One drafter on one prompt source at one setting: all that needs no clock."""

    drafter: str
    head_digest: str | None
    """Of the weights, if the drafter is one head."""
    prompts: str
    prompt_count: int
    batch_size: int
    largest_batch: int
    """Less than `batch_size` if there were too few prompts to fill it."""
    draft_tokens: int | str
    as_served: bool
    temperature: float
    """As served, the commonest among the requests."""
    top_k: int | None
    top_p: float | None
    options: list[str]
    """The further settings that every request had, such as `repetition_penalty 1.1`."""
    draft_rule: str
    tree_nodes: int | None
    max_new_tokens: int
    exact: bool
    """False if acceptance was set or verification was sparse, so that the output is not the target's."""
    engines: dict[str, str | None]
    """For each engine, None if it can run this drafter and setting, and otherwise why not."""
    commands: dict[str, str]
    """For each engine that can, the shell command that serves it."""
    rounds: int
    accept_length: float
    accept_length_interval: Interval
    engine_accept_length: float | None
    """Without drawn drafts and forced tokens, which serving engines lack. None if there were none."""
    acceptance_rate: float
    acceptance_by_position: list[float]
    accept_length_by_category: dict[str, float]
    by_category: dict[str, Group]
    by_prompt_length: dict[str, Group]
    by_turn: dict[str, Group]
    by_setting: dict[str, Group]
    by_answer_position: dict[str, Group]
    by_prompt: dict[str, list[int]] = field(repr=False)
    """A key of each prompt, with its rounds and its accepted drafts, for paired comparisons."""
    rounds_by_proposer: dict[str, float]
    vocabulary_coverage: float | None
    outputs: list[dict[str, list[int]]] = field(repr=False)
    releases: dict[str, str] = field(default_factory=dict)
    """For each engine that can only in some releases, which ones, as in `vLLM up to 0.33`."""
    draft_p_min: float | None = None
    draft_n_min: int | None = None
    by_modality: dict[str, Group] = field(default_factory=dict)
    sparse_verify: int | None = None
    divergence: dict[str, float] | None = None
    """Under `sparse_verify`, from the dense target: `kl` and `same_best_token`."""
    chat_options: dict[str, Any] = field(default_factory=dict)
    """What the chat template was given, where a row did not say otherwise."""

    @property
    def drafts(self) -> str:
        if self.tree_nodes:
            return f"a tree of {self.tree_nodes} to depth {self.draft_tokens}"
        return counted(self.draft_tokens, "draft")

    @property
    def sampling(self) -> str:
        sampling = f"temperature {self.temperature:g}" if self.temperature else "greedy"
        return ", ".join([f"as served, mostly {sampling}" if self.as_served else sampling, *self.options])


@dataclass(frozen=True, kw_only=True)
class Result(AcceptanceResult):
    """With the timings. Speeds leave prefill out, unless named end to end."""

    repeats: int
    timings: int
    """How many paired timings the intervals of speed rest on."""
    cpu_share: float | None
    """The share of the timed work for which this process had a core."""
    speed_drift: float | None
    """How much slower the machine was in the slowest third of the timings than in the fastest."""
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
    """The share of greedy answers that equal the baseline's; None if there are none."""
    samples: list[QuotedOutput] = field(repr=False)
    """For the page. The JSON form holds no text of a prompt or an answer."""
    overlap_bound: float | None = None
    """The most that drafting during verification could multiply this speed by."""
    hit_rate: float | None = None
    """With a draft device, the share of rounds whose draft was made ahead."""


@dataclass(frozen=True, kw_only=True)
class Paired:
    """The difference between two accept lengths. The counts are of prompts, and 0 where those were not paired."""

    accept_length_gain: float | None = None
    accept_length_gain_interval: Interval = None
    wins: int = 0
    losses: int = 0
    paired_prompts: int = 0


@dataclass(frozen=True)
class Comparison(Paired):
    """`drafter` against `other`, on the same batches. The `ratio` is of their decode speeds, if those were timed."""

    drafter: str
    other: str
    prompts: str
    batch_size: int
    draft_tokens: int | str
    temperature: float
    ratio: float | None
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
    commands: dict[str, str] = field(default_factory=dict)
    """If it pays: for each of the engines that can run it, the shell command."""
    timings_needed: int | None = None
    """If it is unclear: about how many more timings would settle it, unless it is too close to call."""


@dataclass(frozen=True)
class Drift(Paired):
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


@dataclass(frozen=True)
class Replay:
    """The outcome of a run whose target only a server ran."""

    accept_length: float | None
    """Of greedy rounds, replayed on the held-out answers. None if there are none."""
    draft_tokens: int
    commands: list[str]
    """They serve the head, and measure its speedup."""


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
    acceptance: list[AcceptanceResult] = field(default_factory=list)
    """In place of `results`, where nothing was timed."""
    interrupted: bool = False
    replay: Replay | None = None

    def fields(self, outputs: bool = False) -> dict[str, Any]:
        """The JSON form. With `outputs`, it includes the token ids of every prompt and answer."""
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        for result in fields["results"] + fields["acceptance"]:
            for key in ("samples",) if outputs else ("samples", "outputs"):
                result.pop(key, None)
        return fields

    def save(self, path: str | Path, outputs: bool = False) -> None:
        FORMAT.write(Path(path).expanduser(), self.fields(outputs), private=outputs)

    def save_page(self, path: str | Path, metrics: str | Path | None = None) -> None:
        """Write one self-contained HTML page. `metrics` is a run's metrics.jsonl, for the training curves."""
        if not self.results:
            raise SpecdecError("The page shows timed results, and this report has none. Save it as JSON.")
        from specdec.report.page import write_page  # Slow to import, and it imports this module.

        write_page(self, Path(path).expanduser(), None if metrics is None else Path(metrics).expanduser())


def describe_environment(engine: Engine) -> dict[str, Any]:
    return describe_machine(engine.target.device, engine.target.dtype, engine.mode)


def describe_machine(device: torch.device, dtype: torch.dtype, decode_mode: str) -> dict[str, Any]:
    versions = {"specdec": __version__, "python": platform.python_version()}
    return {
        "hardware": hardware_name(device),
        "threads": torch.get_num_threads(),
        "versions": versions | {package: version(package) for package in ("torch", "transformers")},
        "dtype": dtype_name(dtype),
        "decode_mode": decode_mode,
    }
