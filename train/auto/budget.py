"""Divide a time budget between answering and training, and size the run to it. Nothing here touches a model."""

import math
from dataclasses import dataclass
from typing import Any

from specdec.train.auto.probe import Answering, Rounds
from specdec.train.auto.survey import SELF_TOKENS, Prompts

PASSES, FEWEST_PASSES = 4, 2
"""Over each answer. Writing a token costs several times as much as training on it, and repeats still help."""
ANSWERING_SHARES = (0.25, 0.45)
"""The least and the most of the time, unless the prompts run out or training could not get through them."""
STEPS, BATCH_TOKENS = 1200, (1024, 131072)
"""Batches are sized to give so many steps, within these bounds."""
VALIDATIONS, HELD_OUT_SAMPLES = 6, 40
SHARDS = 8
"""For each process. The clock is read between shards."""
EVALUATION_SHARE = 0.04
FEWEST_PROMPTS, MOST_WRITTEN = 16, 100_000
"""More `self` prompts than that would only repeat their openings."""


def clamp(value: float, least: float, most: float) -> float:
    return max(least, min(value, most))


def size_keys(tokens: float, processes: int) -> dict[str, Any]:
    """For a run with the time to write about so many tokens. A small one needs many answers more than long ones."""
    length, vocabulary = (128, 8192) if tokens < 1e6 else (256, 16384) if tokens < 1e7 else (1024, 32000)
    batch = round(clamp(PASSES * tokens / STEPS, BATCH_TOKENS[0] * processes, BATCH_TOKENS[1]))
    return {"data.max_new_tokens": length, "head.draft_vocab": vocabulary, "train.batch_tokens": batch}


def loss_vocabulary(vocabulary: int, batch_tokens: int) -> int | None:
    """A quarter of the draft vocabulary, but enough for all of a batch's tokens. None where that would save little."""
    size = max(vocabulary // 4, 2 * batch_tokens)
    return size if size <= vocabulary // 2 else None


def learning_rate(width: int, steps: float) -> float:
    """Muon's. The fit is to the published 1e-3 at width 4,096, and to what trained best at width 576."""
    return float(f"{1e-3 * (4096 / width) ** 0.75 * clamp((STEPS / steps) ** 0.35, 1, 2):.1e}")


def evaluation_size(seconds: float, rounds: Rounds, read_seconds: float, passes: float) -> tuple[int, int, float]:
    """The prompts, the answers' length and the seconds of a closing evaluation that runs a drafter `passes` times."""

    def cost(prompts: int, length: int) -> float:
        return passes * prompts * (2 * read_seconds + length * rounds.step_seconds * (1 + rounds.cost / 1.7))

    sizes = ((64, 256), (30, 128), (18, 64), (12, 64), (9, 48), (6, 32))
    size = next((each for each in sizes if cost(*each) <= EVALUATION_SHARE * seconds), sizes[-1])
    return *size, cost(*size)


@dataclass(frozen=True)
class Work:
    """What one sample costs, in seconds of the whole team."""

    prompts: Prompts
    answer: float
    """The tokens expected in it."""
    speeds: Answering
    trained: float
    """Samples a second, with their states at hand."""
    processes: int
    image_seconds: float = 0.0
    """For one process to encode one image."""

    @property
    def seeing(self) -> float:
        """What its images add, for a prompt of the user's."""
        return self.prompts.distinct_images * self.image_seconds / self.processes

    @property
    def reading(self) -> float:
        return (self.prompts.mean - self.prompts.shared + self.answer) / self.speeds.reading / self.processes

    @property
    def answering(self) -> float:
        if self.prompts.kept_answer:
            return self.reading
        alone = (self.prompts.mean - self.prompts.shared) / self.speeds.reading + self.answer / self.speeds.writing
        return alone / self.processes

    @property
    def prompting(self) -> float:
        return SELF_TOKENS * (1 / self.speeds.reading + 1 / self.speeds.writing) / self.processes

    def training(self, stored: bool) -> float:
        return 1 / self.trained + (0 if stored else self.reading + self.seeing)


@dataclass(frozen=True)
class Split:
    own: int
    written: int
    """Prompts of the user's, and those that the target writes."""
    prompting: float
    answering: float
    training: float
    """Seconds."""
    passes: float

    @property
    def count(self) -> int:
        return self.own + self.written

    @classmethod
    def of(cls, seconds: float, work: Work, stored: bool, fills: bool, limit: int | None) -> "Split":
        """`fills` says whether `self` may add prompts, and `limit` is a count that the user has set."""
        each, one_own = work.training(stored), work.answering + work.seeing
        usual, most = (one_own / (one_own + passes * each) for passes in (PASSES, FEWEST_PASSES))
        spend = seconds * min(clamp(usual, *ANSWERING_SHARES), most)
        own = int(min(work.prompts.own, limit or max(FEWEST_PROMPTS, spend / one_own)))
        spare = spend - own * one_own if own == work.prompts.own else 0  # The user's prompts all come first.
        affordable = min(MOST_WRITTEN, int(spare / (work.answering + work.prompting)))
        written = max(0, limit - own if limit else max(affordable, FEWEST_PROMPTS - own)) if fills else 0
        prompting, answering = written * work.prompting, own * one_own + written * work.answering
        training = max(seconds - prompting - answering, (1 - ANSWERING_SHARES[1]) * seconds)
        return cls(own, written, prompting, answering, training, training / each / (own + written))

    def data_keys(self, processes: int) -> dict[str, Any]:
        return {
            "data.limit": self.count,
            "data.validation": round(clamp(HELD_OUT_SAMPLES / self.count, 0.005, 0.1), 3),
            "data.shard_size": math.ceil(clamp(self.count / SHARDS / processes, 8, 1024)),
            # The probe's short rows are quicker than real ones, so the answers get some slack.
            "data.max_minutes": minutes(1.25 * self.answering),
        }

    def train_keys(self, tokens: float, width: int, processes: int, continued: bool) -> dict[str, Any]:
        """`tokens` are those of a sample."""
        total = self.passes * self.count * tokens
        batch = 256 * round(clamp(total / STEPS, BATCH_TOKENS[0] * processes, BATCH_TOKENS[1]) / 256)
        steps = max(1, total / max(batch, tokens))
        return {
            "train.max_minutes": minutes(self.training),
            "train.batch_tokens": batch,
            "train.lr": learning_rate(width, steps) / (10 if continued else 1),
            "train.validation_steps": math.ceil(steps / VALIDATIONS),
            "train.checkpoint_minutes": minutes(clamp(self.training / VALIDATIONS, 60, 600)),
        }


def minutes(seconds: float) -> float:
    return max(0.01, round(seconds / 60, 2))
