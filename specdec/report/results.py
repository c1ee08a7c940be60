"""The plain data types that make up a report. Their fields are the keys of its JSON form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specdec.support.terminal import format_count

OWN_DECODER = "specdec"
"""The engine name that stands for specdec's own decoder, which can run every setting."""
OVERLAP = "overlap"
"""The kind of finding for evaluation prompts that were trained on, which inflate accept length."""
LOOPS = "looping"
"""The kind of finding for completions that repeat themselves, which inflate accept length."""

MIN_PROMPTS = 5
"""The fewest prompts whose interval is shown, or can establish a gain or a loss."""
MIN_TIMINGS = 4
"""The fewest paired timings of which the same holds."""

Interval = list[float] | None
"""A 95% jackknife confidence interval as `[low, high]`, or None if there was too little data."""


def is_enough_data(prompts: int, timings: int) -> bool:
    """Return whether a speedup from this many prompts and paired timings has a usable interval."""
    return prompts >= MIN_PROMPTS and timings >= MIN_TIMINGS


@dataclass(frozen=True)
class Group:
    """The metrics of a subset of a source's prompts, such as one category."""

    prompt_count: int
    accept_length: float
    speedup: float | None


@dataclass(frozen=True)
class Reasoning:
    """The metrics of the completions that think. An accept length is None if it has no rounds."""

    accept_length_inside: float | None
    accept_length_after: float | None
    unfinished_share: float
    """The fraction of those completions that ended before their thought did."""


@dataclass(frozen=True)
class QuotedOutput:
    """A prompt and its completion, as quoted on the HTML page."""

    prompt: str
    category: str | None
    pieces: list[tuple[str, str | None]]
    """The completion as `(text, proposer)` pairs. The proposer is None for the target's tokens."""


@dataclass(frozen=True, kw_only=True)
class AcceptanceResult:
    """The untimed metrics of one drafter on one prompt source at one setting."""

    drafter: str
    head_digest: str | None
    """The digest of the head's weights, if the drafter is a single head."""
    prompts: str
    """The name of the prompt source."""
    prompt_count: int
    batch_size: int
    largest_batch: int
    """The batch size reached, which is below `batch_size` if there were too few prompts."""
    draft_tokens: int | str
    as_served: bool
    """Whether the prompts' own sampling parameters, or the generation config's, were applied."""
    temperature: float
    """The most common temperature among the requests."""
    top_k: int | None
    top_p: float | None
    options: list[str]
    """The other sampling parameters that all requests shared, such as `repetition_penalty 1.1`."""
    draft_rule: str
    tree_nodes: int | None
    max_new_tokens: int
    exact: bool
    """Whether the output is the target's. Synthetic acceptance and sparse verification alter it."""
    engines: dict[str, str | None]
    """For each serving engine, why it cannot run this drafter and setting, or None if it can."""
    commands: dict[str, str]
    """The shell command that serves this setting, for each engine that can run it."""
    rounds: int
    accept_length: float
    accept_length_interval: Interval
    engine_accept_length: float | None
    """The accept length without sampled drafts and schema-forced tokens, which serving engines
    lack. None if neither was used."""
    acceptance_rate: float
    acceptance_by_position: list[float]
    accept_length_by_category: dict[str, float]
    by_category: dict[str, Group]
    by_prompt_length: dict[str, Group]
    by_turn: dict[str, Group]
    by_setting: dict[str, Group]
    by_answer_position: dict[str, Group]
    by_prompt: dict[str, list[int]] = field(repr=False)
    """`[rounds, accepted draft tokens]` by each prompt's hash, for paired comparisons."""
    rounds_by_proposer: dict[str, float]
    vocabulary_coverage: float | None
    outputs: list[dict[str, list[int]]] = field(repr=False)
    releases: dict[str, str] = field(default_factory=dict)
    """The releases needed, such as `vLLM up to 0.33`, for engines where only some can run it."""
    draft_p_min: float | None = None
    draft_n_min: int | None = None
    by_modality: dict[str, Group] = field(default_factory=dict)
    sparse_verify: int | None = None
    divergence: dict[str, float] | None = None
    """With `sparse_verify`, the distance from the dense target: `kl` and `same_best_token`."""
    chat_options: dict[str, Any] = field(default_factory=dict)
    """The chat template's keyword arguments, which a prompt's own may have overridden."""
    cut_share: float = 0.0
    """The fraction of the completions that the length limit ended."""
    reasoning: Reasoning | None = None
    """None if no completion has a thought."""

    @property
    def reliable_accept_length_interval(self) -> Interval:
        """Return the accept length's interval, or None if too few prompts are behind it."""
        return self.accept_length_interval if self.prompt_count >= MIN_PROMPTS else None

    @property
    def drafts(self) -> str:
        """Describe the draft's shape, as in `4 drafts` or `a tree of 16 to depth 4`."""
        if self.tree_nodes:
            return f"a tree of {self.tree_nodes} to depth {self.draft_tokens}"
        return format_count(self.draft_tokens, "draft")

    @property
    def sampling(self) -> str:
        """Describe the sampling parameters, as in `temperature 0.7, repetition_penalty 1.1`."""
        description = f"temperature {self.temperature:g}" if self.temperature else "greedy"
        if self.as_served:
            description = f"as served, mostly {description}"
        return ", ".join([description, *self.options])


@dataclass(frozen=True, kw_only=True)
class Result(AcceptanceResult):
    """The acceptance and timing metrics of one drafter on one prompt source at one setting.

    Speeds exclude prefill, unless they are named end to end. The baseline is plain decoding.
    """

    repeats: int
    timings: int
    """The number of paired timings behind the speedup intervals."""
    cpu_share: float | None
    """The fraction of the timed work during which this process had a CPU core."""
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
    """The fraction of greedy completions that equal the baseline's, or None if none is greedy."""
    samples: list[QuotedOutput] = field(repr=False)
    """The completions quoted on the page. The JSON form holds no prompt or completion text."""
    overlap_bound: float | None = None
    """The largest factor by which drafting during verification could raise this speed."""
    hit_rate: float | None = None
    """With a draft device, the fraction of rounds whose draft was prepared during verification."""

    @property
    def has_enough_data(self) -> bool:
        """Return whether there are enough prompts and timings for a speedup's interval to count."""
        return is_enough_data(self.prompt_count, self.timings)

    @property
    def reliable_speedup_interval(self) -> Interval:
        """Return the decode speedup's interval, or None if too little data is behind it."""
        return self.speedup_interval if self.has_enough_data else None

    @property
    def reliable_end_to_end_interval(self) -> Interval:
        """Return the end-to-end speedup's interval, or None if too little data is behind it."""
        return self.end_to_end_interval if self.has_enough_data else None


@dataclass(frozen=True, kw_only=True)
class Paired:
    """The difference between two accept lengths.

    `wins`, `losses` and `paired_prompts` count prompts, and are 0 if the prompts were not paired.
    """

    accept_length_gain: float | None = None
    accept_length_gain_interval: Interval = None
    wins: int = 0
    losses: int = 0
    paired_prompts: int = 0


@dataclass(frozen=True)
class Comparison(Paired):
    """A comparison of `drafter` with the drafter `other`, on the same batches."""

    drafter: str
    other: str
    prompts: str
    batch_size: int
    draft_tokens: int | str
    temperature: float
    ratio: float | None
    """The decode speed of `drafter` over that of `other`, or None if they were not timed."""
    interval: Interval
    """The confidence interval of `ratio`."""
    timings: int = 0
    """The number of paired timings behind it."""


@dataclass(frozen=True)
class Oracle:
    """The speedup on one source if every round had used its best drafter and draft length."""

    prompts: str
    prompt_count: int
    speedup_bound: float | None
    """The bound, computed and not timed. None if no completion was the same under every drafter."""
    round_costs: dict[str, dict[int, float]]
    """The oracle's choices: a round's measured cost in plain steps, by drafter and draft length."""


@dataclass(frozen=True)
class Finding:
    """A reason why a drafter is weak on a prompt source, or looks better than it is."""

    drafter: str
    prompts: str
    kind: str
    message: str
    remedy: str


@dataclass(frozen=True)
class Verdict:
    """The recommendation of what to serve, for one prompt source and temperature."""

    prompts: str
    temperature: float
    outcome: str
    """`pays`, `unclear`, `does not pay` or `nothing to serve`. With the last, the fields that
    describe a setting are None."""
    headline: str
    details: list[str]
    drafter: str | None = None
    draft_tokens: int | str | None = None
    batch_size: int | None = None
    end_to_end_speedup: float | None = None
    stops_paying_at: int | None = None
    """The first larger batch size measured at which the setting is not clearly faster, if any."""
    commands: dict[str, str] = field(default_factory=dict)
    """If the setting pays, the shell command that serves it, for each engine that can run it."""
    timings_needed: int | None = None
    """If the outcome is unclear, about how many more timings would settle it. None if it is too
    close to call."""
    asides: list[str] = field(default_factory=list)
    """Those of the `details` that only give background, which the terminal's short form omits."""

    def recommended(self, results: Sequence[Result]) -> Result:
        """Return the one of `results` that this recommends, or else the first that it judged."""
        judged = [
            result
            for result in results
            if (result.prompts, result.temperature) == (self.prompts, self.temperature)
        ]
        setting = (self.drafter, self.draft_tokens, self.batch_size)
        for result in judged:
            if (result.drafter, result.draft_tokens, result.batch_size) == setting:
                return result
        return judged[0]


@dataclass(frozen=True)
class Drift(Paired):
    """A comparison of a result with its counterpart in an earlier report. Tuples are (old, new)."""

    drafter: str
    prompts: str
    batch_size: int
    draft_tokens: int | str
    temperature: float
    change: str
    """`lower`, `higher`, `within the noise`, `of unknown significance` or `not in the old
    report`."""
    accept_length: tuple[float, float] | None = None
    speedup: tuple[float, float] | None = None
    by_category: dict[str, tuple[float, float]] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)
    """The other conditions that changed between the two runs, such as the hardware."""


@dataclass(frozen=True)
class Replay:
    """The outcome of a training run whose target ran only on a server, so nothing was timed."""

    accept_length: float | None
    """The greedy accept length, replayed on the held-out completions. None if there are none."""
    draft_tokens: int
    commands: list[str]
    """The shell commands that serve the head and measure its speedup."""


@dataclass
class ReportData:
    """The contents of a report. Its subclass `Report` adds the methods that save it."""

    target: str
    environment: dict[str, Any]
    results: list[Result]
    engines: list[str] = field(default_factory=list)
    """The engines that the user serves with. An empty list means any serving engine."""
    sources: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    """For each prompt source, the counts of `skipped` and `cut` rows, by reason."""
    verdicts: list[Verdict] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    oracle: list[Oracle] = field(default_factory=list)
    drift: list[Drift] | None = None
    served: list[dict[str, Any]] | None = None
    training: dict[str, Any] | None = None
    acceptance: list[AcceptanceResult] = field(default_factory=list)
    """The results of an acceptance-only evaluation, which leaves `results` empty."""
    interrupted: bool = False
    replay: Replay | None = None
    adapter: str | None = None
    """The LoRA that was applied to the target, if any."""
    slower_than_engines: list[str] = field(default_factory=list)
    """Why the target ran slower than it would in a serving engine. Each is a clause."""
