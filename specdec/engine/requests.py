"""What goes into the engine, and what comes out."""

import hashlib
import math
import reprlib
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.limits import (
    DEEPEST_TREE,
    LONGEST_STOP_STRING,
    MOST_DRAFT_TOKENS,
    MOST_STOP_STRINGS,
    MOST_STOP_TOKENS,
    MOST_TREE_NODES,
)
from specdec.ops.penalties import Penalties
from specdec.ops.sampling import Sampling
from specdec.sampling_params import api_fields
from specdec.support.detokenizer import Detokenizer
from specdec.support.images import images_of
from specdec.target.grammar import Matcher

AUTO = "auto"
"""How users and reports write a draft length of None."""
DRAWING_RULES = ("sample", "block")
DRAFT_RULES = (*DRAWING_RULES, "best")


@dataclass(frozen=True)
class RequestParams:
    max_new_tokens: int = 128
    draft_tokens: int | None = None
    """The length of a chain, or the depth of a tree. None chooses it for each round."""
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    batch_size: int = 1
    """How many prompts of one call run at once."""
    stop_tokens: tuple[int, ...] | None = None
    """None stops where the target's generation config does."""
    draft_rule: str | None = None
    """When sampling: `sample` draws each draft token, `block` also verifies them jointly, and `best` takes the
    drafter's likeliest. All are exact. None is `sample` for one drafter's fixed chain. Otherwise it is `best`, under
    which an answer follows its seed whatever is drafted."""
    tree_nodes: int | None = None
    """Draft a tree of this many tokens in place of a chain."""
    probe: bool = False
    """Emit one token a round, so that the rounds record what a draft from every position would have gained."""
    adjustments: Penalties = field(default_factory=Penalties)
    stop: tuple[str, ...] = ()
    """The answer ends with the token that completes one of these, and its text ends before the string."""
    schema: str | None = None
    """A JSON schema that the answer follows, as JSON text."""
    drafts_forced: bool = True
    """Whether the tokens that the schema forces go into the draft, as they do in no serving engine."""
    draft_p_min: float = 0.0
    """A head's or a model's draft ends before the first token that it gives a smaller chance than this."""
    draft_n_min: int = 0
    """Such a draft is dropped if it then has fewer tokens than this."""

    def __post_init__(self) -> None:
        most = {
            "draft_tokens": DEEPEST_TREE if self.tree_nodes else MOST_DRAFT_TOKENS,
            "tree_nodes": MOST_TREE_NODES,
        }
        for name in ("max_new_tokens", "batch_size", *most):
            value, limit = getattr(self, name), most.get(name, math.inf)
            if not (value is None and name in most) and not (
                type(value) is int and 1 <= value <= limit
            ):
                allowed = f" from 1 to {limit}" if name in most else ", 1 or more"
                raise SpecdecError(
                    f"{name.replace('_', '-')} is {value!r}. Use a whole number{allowed}."
                )
        stop_tokens = self.stop_tokens or ()
        if len(stop_tokens) > MOST_STOP_TOKENS or not all(
            type(token) is int and token >= 0 for token in stop_tokens
        ):
            raise SpecdecError(
                f"stop_tokens is {reprlib.repr(stop_tokens)}. Give a list of up to {MOST_STOP_TOKENS} token ids, which "
                "are whole numbers."
            )
        if len(self.stop) > MOST_STOP_STRINGS or not all(
            isinstance(each, str) and 0 < len(each) <= LONGEST_STOP_STRING for each in self.stop
        ):
            raise SpecdecError(
                f"stop is {reprlib.repr(self.stop)}. Give up to {MOST_STOP_STRINGS} strings, of 1 to "
                f"{LONGEST_STOP_STRING} characters each."
            )
        if self.draft_rule not in (None, *DRAFT_RULES):
            raise SpecdecError(f"The draft rule is '{self.draft_rule}'. Use sample, block or best.")
        if self.draft_rule in DRAWING_RULES and self.tree_nodes:
            raise SpecdecError(
                "A tree holds the likeliest tokens, not drawn ones. Leave out the draft rule."
            )
        if not (isinstance(self.draft_p_min, int | float) and 0 <= self.draft_p_min <= 1):
            raise SpecdecError(f"draft-p-min is {self.draft_p_min!r}. Use a number from 0 to 1.")
        if not (
            type(self.draft_n_min) is int
            and 0 <= self.draft_n_min <= (self.draft_tokens or MOST_DRAFT_TOKENS)
        ):
            raise SpecdecError(
                f"draft-n-min is {self.draft_n_min!r}. Use a whole number, up to the draft's length."
            )
        if self.cuts_drafts and (self.tree_nodes or self.draft_rule in DRAWING_RULES):
            raise SpecdecError(
                "draft-p-min and draft-n-min cut a chain of likeliest tokens. Leave out the tree and the draft rule."
            )
        if not (type(self.seed) is int and 0 <= self.seed < 2**63):
            raise SpecdecError(
                f"The seed is {self.seed!r}. Use a whole number from 0 to 2**63 - 1."
            )

    @property
    def cuts_drafts(self) -> bool:
        return bool(self.draft_p_min or self.draft_n_min)

    @cached_property
    def stop_set(self) -> frozenset[int] | None:
        return None if self.stop_tokens is None else frozenset(self.stop_tokens)

    def api_fields(self, dialect: str = "vllm") -> dict[str, Any]:
        """Return the numeric sampler and penalty options under a serving engine's names for them.

        An unset option has its neutral value. `dialect` is `vllm` or `llama.cpp`.
        """
        return api_fields(vars(self.sampling) | vars(self.adjustments), dialect)

    def rule(self, parts: int) -> str:
        """The draft rule that applies to a drafter of so many parts."""
        fixed_chain = self.draft_tokens and parts == 1 and not (self.tree_nodes or self.cuts_drafts)
        return self.draft_rule or ("sample" if fixed_chain else "best")


class DraftPlan(NamedTuple):
    """How rounds are drafted. Requests run in one batch only if they agree on this."""

    draft_tokens: int | None = None
    tree_nodes: int | None = None
    draws: bool = False
    """Whether draft tokens are drawn."""
    probe: bool = False
    as_block: bool = False
    """Whether drawn tokens are verified as a block."""
    p_min: float = 0.0
    n_min: int = 0


class Round(NamedTuple):
    drafted: int
    accepted: int
    proposer: int = 0
    """Which part of a mix drafted."""


@dataclass
class RequestOutput:
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    """A stop token is included."""
    from_draft: list[bool] = field(default_factory=list)
    """For each token, whether the drafter proposed it."""
    rounds: list[Round] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list, repr=False, compare=False)
    """For each token, the seconds from the start of the call until it was known."""
    finish: str | None = None
    """`stop`, `length` or `error`, once it has ended."""
    states: Tensor | None = field(default=None, repr=False, compare=False)
    """If the engine keeps them: [tokens, (taps + 1) * H] on the CPU, for every position but the last."""
    stop_string: str | None = None
    """The one that ended it, if one did."""
    error: Exception | None = field(default=None, compare=False)
    """What ended it, if it failed. A `SpecdecError` is the request's own fault."""


@dataclass(eq=False)
class Request:
    """A prompt to answer. All its random numbers come from its settings' seed and its `number`."""

    prompt_ids: list[int]
    settings: RequestParams
    number: int = 0
    """Its place among the prompts of a call."""
    start: float = field(default_factory=time.perf_counter)
    outbox: deque["Update"] = field(default_factory=deque, repr=False)
    """Whichever thread steps the engine leaves this request's updates here."""
    salt: str = ""
    """Requests share cached prefixes only if they agree on this."""

    def __post_init__(self) -> None:
        self.answer, self.images = RequestOutput(self.prompt_ids), images_of(self.prompt_ids)
        self.matcher: Matcher | None = None
        self.text: Detokenizer | None = None
        """The engine gives it these, if it has a schema or stop strings. They outlast a preemption."""
        self.prepared = False
        self._reported = 0

    def append(self, token: int, stop_tokens: Collection[int], context: int) -> None:
        """Add a token to the answer, and end that if a stop token, a stop string or the limit says so.

        Raises a `SchemaError`, and adds nothing, if the request's grammar cannot take the token.
        """
        answer, matcher = self.answer, self.matcher
        stops = token in (stop_tokens if self.settings.stop_set is None else self.settings.stop_set)
        # Nothing can follow a stop token in a grammar, even if this request does not count it as one.
        stops = stops or (matcher is not None and token in matcher.stops)
        if matcher is not None and not stops:
            matcher.advance(token)
        full = len(answer.token_ids) + 1 == self.limit(context)
        if self.text is not None:
            self.text.add([token], last=stops or full)
            answer.stop_string = self.text.stopped_by
        answer.token_ids.append(token)
        if stops or answer.stop_string or full:
            answer.finish = "stop" if stops or answer.stop_string else "length"

    def fail(self, error: Exception) -> None:
        self.answer.finish, self.answer.error = "error", error

    @property
    def has_news(self) -> bool:
        """Whether the answer has grown or ended since the last update was delivered."""
        return bool(self.answer.finish) or len(self.answer.token_ids) > self._reported

    def deliver(self) -> "Update":
        """Put what is new since the last update into the outbox, and return it."""
        update = Update(self, self._reported, len(self.answer.token_ids), self.answer.finish)
        self._reported = update.end
        self.outbox.append(update)
        return update

    def cache_keys(self) -> list[int]:
        """Its tokens as the prefix cache knows them. Each of an image's is a negative number that names the image."""
        keys = self.prompt_ids + self.answer.token_ids
        for image in self.images:
            keys[image.start : image.end] = [_negative(image.identity)] * (image.end - image.start)
        if self.salt:
            keys[0] = _negative(f"{keys[0]} {self.salt}")
        return keys

    def limit(self, context: int) -> int:
        """The most tokens that its answer can have."""
        return min(self.settings.max_new_tokens, context - len(self.prompt_ids))

    def uniforms(self, count: int) -> np.ndarray:
        """The numbers that choose its first `count` tokens."""
        return np.random.default_rng([self.settings.seed, self.number]).random(count, np.float32)

    @cached_property
    def noise(self) -> np.random.Generator:
        """The source of the numbers that draw its drafts and judge them."""
        return np.random.default_rng(
            np.random.SeedSequence([self.settings.seed, self.number], spawn_key=[1])
        )


def _negative(text: str) -> int:
    return -1 - int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16])


class Update(NamedTuple):
    """An answer has gained the tokens from `start` to `end`. It may have grown further by the time this is read."""

    request: Request
    start: int
    end: int
    finish: str | None

    @property
    def answer(self) -> RequestOutput:
        return self.request.answer


def require_room(prompt_length: int, context: int) -> None:
    if prompt_length == 0:
        raise SpecdecError("The prompt is empty. Give some text for the target to answer.")
    if prompt_length >= context:
        raise SpecdecError(
            f"The prompt has {prompt_length} tokens, which leaves no room for an answer in the target's context of "
            f"{context}. Shorten the prompt, or use a target with a longer context."
        )


def require_known_tokens(settings: RequestParams, vocab_size: int) -> None:
    biased = [token for token, _ in settings.adjustments.logit_bias]
    for what, tokens in (("stop token", settings.stop_tokens), ("token of logit-bias", biased)):
        if max(tokens or [0]) >= vocab_size:
            raise SpecdecError(
                f"A {what} is outside the target's vocabulary. Use ids below {vocab_size}."
            )
