"""Measure the heads that a run could start from, on a few of the target's own completions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.heads.io import HeadSource
from specdec.prompts.chat import Chat
from specdec.support.hardware import synchronize
from specdec.support.terminal import suppress_logs
from specdec.target.model import Target
from specdec.train.auto.candidates import Candidate
from specdec.train.data.completion_sources import load_for_run
from specdec.train.data.features import StateReader
from specdec.train.data.packing import Packer, has_anchors
from specdec.train.data.shards import Sample, new_sample
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.validation import replayed_accept_length
from specdec.train.resolve import ResolvedRecipe, Source
from specdec.train.start.mapping import HeadMapping
from specdec.train.start.token_bridge import MISSING, TokenBridge

TRIAL_PROMPTS = (
    "Why do some lakes freeze in winter while others nearby do not?",
    "A baker fills 14 trays with 12 rolls each and sells 129. How many rolls are left?",
    "Write a Python function that merges two sorted lists into one.",
    "Draft a short note that asks a neighbour to water my plants next week.",
    "A train covers 210 km in 3 hours. How far does it go in 5 hours at that speed?",
    "Write a Python class for a queue that holds at most n items.",
    "What should I think about before I adopt an older dog?",
    "A jacket costs $80 after a 20% discount. What was its price before?",
    "Write a SQL query that lists each customer with the total of their orders.",
    "Tell me how paper was made before there were machines.",
    "Three friends share 96 marbles in the ratio 1:2:5. How many does each get?",
    "Write a JavaScript function that counts the words in a string.",
)
"""The prompts of a run that has none of the user's. They are model-written."""
MIN_PROMPTS = 6
MIN_COMPLETION_TOKENS = 32
MAX_COMPLETION_TOKENS = 128
KEPT_BY_MAPPING = 0.9
"""The fraction of its accepted draft tokens that a head is expected to keep through mapping."""


@dataclass(frozen=True)
class Trial:
    """A candidate, with the accept length that it starts at."""

    candidate: Candidate
    accept_length: float
    """For a head that must be mapped, this is estimated from the head on its own target."""
    relative_size: float
    """The head's hidden size over the target's."""
    is_mapped: bool = False
    old_target_token_seconds: float = 0.0
    """The time that the head's own target takes to read one of this target's tokens."""


def generate_trial_samples(
    target: Target, chat: Chat, user_prompts: Sequence[list[int]], tokens: float, max_length: int
) -> list[Sample]:
    """Complete a few of `user_prompts` greedily, or else of `TRIAL_PROMPTS`, in about `tokens`.

    No completion is longer than `max_length`.
    """
    prompts = list(user_prompts) or [
        chat.tokenize(chat.render([{"role": "user", "content": text}])) for text in TRIAL_PROMPTS
    ]
    prompts = [prompt for prompt in prompts if len(prompt) + 1 < target.max_model_len]
    if not prompts:
        return []
    mean_length = sum(map(len, prompts)) / len(prompts)
    affordable = int(tokens / (mean_length + MAX_COMPLETION_TOKENS))
    # Long prompts cost more than their completions, so fewer of them must do.
    fewest = MIN_PROMPTS if mean_length < 4 * MAX_COMPLETION_TOKENS else 2
    prompts = prompts[: max(fewest, affordable)]
    length = max(MIN_COMPLETION_TOKENS, min(int(tokens / len(prompts)), MAX_COMPLETION_TOKENS))
    params = RequestParams(min(length, max_length), batch_size=len(prompts))
    outputs = Engine(target, greedy_graphs=True).generate(prompts, params)
    samples = [new_sample(output.prompt_ids, output.token_ids) for output in outputs]
    return [sample for sample in samples if has_anchors(sample)]


class StartTrials:
    """Replays candidates along `samples` of the target, with drafts of `draft_tokens`."""

    def __init__(self, target: Target, samples: list[Sample], draft_tokens: int) -> None:
        self.target = target
        self.samples = samples
        self.draft_tokens = draft_tokens
        self._states: dict[tuple[int, ...], Packer] = {}

    def measure(self, candidate: Candidate, recipe: ResolvedRecipe) -> Trial:
        """Measure a candidate that `recipe` starts from. Raises `SpecdecError` if it cannot run."""
        with suppress_logs():
            plan = HeadPlan(recipe, self.target.info)
            assert plan.start is not None
            relative_size = plan.config.hidden_size / self.target.info.hidden_size
            if plan.mapping:
                length, token_seconds = self._measure_on_old_target(plan.mapping, recipe)
                return Trial(candidate, length, relative_size, True, token_seconds)
        taps = plan.config.taps
        if taps not in self._states:
            self._states[taps] = self._read(self.target, taps, self.samples, recipe)
        length = self._replay(plan.start, self.target, self._states[taps], recipe)
        return Trial(candidate, length, relative_size)

    def _measure_on_old_target(
        self, mapping: HeadMapping, recipe: ResolvedRecipe
    ) -> tuple[float, float]:
        """Return a head's expected accept length after mapping, and the old target's token time.

        The old target reads the samples' text. A perfect map would give the head those very
        states, so its accept length there is about the most that mapping can give.
        """
        target = self.target
        old_target = load_for_run(recipe.target, mapping.old_info, target.dtype, str(target.device))
        bridge = TokenBridge.between(target, old_target)
        respelled = [_respell(sample, bridge, old_target.max_model_len) for sample in self.samples]
        respelled = [sample for sample in respelled if has_anchors(sample)]
        if not respelled:
            raise SpecdecError("Its own target cannot read these prompts.")
        start = perf_counter()
        packer = self._read(old_target, mapping.source.config.taps, respelled, recipe)
        synchronize(target.device)
        token_seconds = (perf_counter() - start) / sum(len(s.tokens) for s in self.samples)
        old_length = self._replay(mapping.source, old_target, packer, recipe)
        # Where the old tokens are shorter, more of them are easy to guess.
        new_tokens = sum(int(sample.loss_mask.sum()) for sample in self.samples)
        length_ratio = min(1.0, new_tokens / packer.answer_tokens)
        return 1 + KEPT_BY_MAPPING * length_ratio * (old_length - 1), token_seconds

    def _read(
        self, target: Target, taps: tuple[int, ...], samples: list[Sample], recipe: ResolvedRecipe
    ) -> Packer:
        """Compute the samples' hidden states on `target`, and return a packer that holds them."""
        states = StateReader(target, taps, samples)(samples)
        keys = recipe.train.model_copy(update={"depth": self.draft_tokens})
        return Packer(samples, False, lambda numbers: [states[n] for n in numbers], keys)

    def _replay(
        self, source: HeadSource, target: Target, packer: Packer, recipe: ResolvedRecipe
    ) -> float:
        """Return the accept length of the head `source` along the samples of `packer`."""
        config = source.config.with_provenance(depth=self.draft_tokens)
        head = replace(source, config=config).load(target)
        keys = {"train.depth": self.draft_tokens, "train.compile": False}
        recipe = recipe.with_keys(Source.OVERRIDE, keys)
        return replayed_accept_length(head, target, recipe, packer, packer.trained.tolist())


def _respell(sample: Sample, bridge: TokenBridge, max_model_len: int) -> Sample:
    """Return the sample in the old target's tokens, cut to its `max_model_len`."""
    alignment = bridge.align(sample.tokens.tolist())
    prompt_end = int(alignment.old_positions[~sample.loss_mask].max())
    old_tokens = alignment.old_tokens[:max_model_len]
    split = 1 if prompt_end == MISSING else prompt_end + 1
    return new_sample(old_tokens[:split], old_tokens[split:])
