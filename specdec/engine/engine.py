"""The engine as its callers see it: add, abort and step requests, from any number of threads."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from typing import Any

import torch

from specdec.drafters.hooks import hooks_of
from specdec.drafters.lookup import Lookup
from specdec.drafters.parse import Proposer
from specdec.engine.core import EngineCore, EngineOptions, Timing, plan_for
from specdec.engine.recovery import Recovery
from specdec.engine.requests import Request, RequestOutput, RequestParams, Update, require_known_tokens, require_room
from specdec.engine.scheduler import REFILL_SHARE
from specdec.errors import SpecdecError
from specdec.ops.kv_cache import blocks_for
from specdec.support.detokenizer import Detokenizer
from specdec.support.images import images_of, with_images
from specdec.target.grammar import SchemaError
from specdec.target.model import Target

log = logging.getLogger(__name__)

FIRST_CACHE_TOKENS, FIRST_CACHE_BYTES = 8192, 2**28
"""A cache that may grow starts at the smaller of these, which leaves room for some prefixes."""


class Engine:
    """Decodes token ids, and keeps its KV cache, buffers and graphs between calls. Several drafters make a mix.

    It has no thread of its own. Whichever caller is waiting for tokens steps it, on behalf of all of them. `options`
    are the fields of `EngineOptions`.
    """

    def __init__(self, target: Target, drafter: Proposer | Sequence[Proposer] | None = None, **options: Any) -> None:
        self.target, self.options = target, EngineOptions(**options)
        self.timing = Timing()
        """The time of all steps since a caller last replaced it."""
        self._use(list(drafter) if isinstance(drafter, Sequence) else [] if drafter is None else [drafter])
        self._core: EngineCore | None = None
        self._open: dict[Request, None] = {}
        self._added: deque[Request] = deque()
        self._aborted: deque[Request] = deque()
        self._recovery = Recovery()
        self._changed = threading.Condition()
        self._busy = False

    def _use(self, parts: list[Proposer]) -> None:
        self.parts, self.graphs = parts, self.target.backend == "triton"
        reasons = [self.target.host_read, *(part.host_read for part in parts if not isinstance(part, Lookup))]
        if self.graphs and any(reasons):
            log.warning("Decoding without CUDA graphs, which is slower: %s.", next(filter(None, reasons)))
            self.graphs = False

    @property
    def idle(self) -> bool:
        return not (self._open or self._added)

    @property
    def mode(self) -> str:
        if self.graphs:
            return "cuda-graphs"
        return "tuned" if self.target.tuned else "eager"

    @property
    def blocks_in_use(self) -> int:
        """The blocks that requests hold. Those that are only cached do not count."""
        return self._core.scheduler.pool.held if self._core else 0

    def draft_size(self, settings: RequestParams) -> int:
        """The most tokens that a round can accept."""
        return max((settings.draft_tokens or part.longest for part in self.parts), default=0)

    def prepare(self, request: Request) -> None:
        """Give a servable request its grammar and its detokenizer. A schema may take long, so no step does this."""
        settings = request.settings
        if settings.schema:
            request.matcher = self.target.grammars.matcher(settings.schema)
        if settings.stop:
            request.text = Detokenizer(self.target.tokenizer, request.prompt_ids, settings.stop)
        request.prepared = True

    def add(self, request: Request) -> None:
        """Queue a request for the next step. This never waits for a step to end."""
        if not request.prepared:
            self.require_servable(request.prompt_ids, request.settings)
            self.prepare(request)
        self._added.append(request)

    def abort(self, request: Request) -> None:
        """End a request and free its blocks: at once, or when the step that is under way has ended."""
        self._aborted.append(request)
        with self._changed:
            if not self._busy:
                with self._turn():
                    pass  # Every turn ends by dropping what has been aborted.

    def step(self) -> list[Update]:
        """Run one prefill or one round. Each update also goes to its request's outbox."""
        with self._turn():
            return self._step()

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        settings: RequestParams | Sequence[RequestParams],
        keep_going: bool = False,
    ) -> list[RequestOutput]:
        """Answer all the prompts, as `stream` does, and return the answers in their order."""
        answers = {update.request.number: update.answer for update in self.stream(prompts, settings, keep_going)}
        return [answers[number] for number in range(len(prompts))]

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        settings: RequestParams | Sequence[RequestParams],
        keep_going: bool = False,
    ) -> Iterator[Update]:
        """Yield an update whenever an answer grows. Closing or dropping the iterator aborts what is unfinished.

        Each prompt may have settings of its own. The batch size is then the first one's. An answer's error is raised.
        With `keep_going`, an answer whose own schema fails is yielded with its `error`, and the others go on.
        """
        per_prompt = [settings] * len(prompts) if isinstance(settings, RequestParams) else settings
        for prompt, own in zip(prompts, per_prompt, strict=True):
            self.require_servable(prompt, own)
        return self._stream(prompts, per_prompt, keep_going)

    def reserve(self, lengths: Sequence[int], settings: RequestParams) -> None:
        """Make room for any call on prompts of these lengths, so that later calls keep their buffers and graphs."""
        rows = sorted(min(length + settings.max_new_tokens, self.target.context) for length in lengths)
        rows = rows[-settings.batch_size :]
        with self._turn(), self._no_gradients():
            core = self._started(blocks=1)
            core.reserve(plan_for(settings, self.parts), len(rows), rows[-1])
            if not self.options.cache_tokens:
                core.scheduler.pool.grow(sum(blocks_for(length + core.scheduler.scratch) for length in rows))

    def forget(self) -> None:
        """Drop all that earlier answers have taught: the lookups' memory, the statistics and the prefix cache."""
        self.clear_prefix_cache()
        with self._turn():
            if self._core is not None:
                self._core.forget()
            for part in self.parts:
                hooks_of(part).forget()

    def replace_parts(self, parts: Sequence[Proposer]) -> None:
        """Draft with these from the next step on. Running requests are read again, and go on where they were."""
        with self._turn():
            self._use(list(parts))
            self._added.extendleft(reversed(self._open))
            self._core, self._open = None, {}

    def save_lookups(self) -> None:
        """Wait until the lookups' cache files hold every finished answer."""
        for part in self.parts:
            if isinstance(part, Lookup) and (cache := part.cache):
                cache.flush()

    def clear_prefix_cache(self) -> None:
        with self._turn():
            if self._core is not None:
                self._core.scheduler.pool.clear()

    def require_servable(self, prompt: Sequence[int], settings: RequestParams) -> None:
        target, cache_tokens = self.target, self.options.cache_tokens
        require_room(len(prompt), target.context)
        if min(prompt) < 0 or max(prompt) >= target.info.vocab_size:
            raise SpecdecError(
                f"A prompt has token ids outside the target's vocabulary of {target.info.vocab_size}. "
                "Encode it with the target's own tokenizer."
            )
        if images_of(prompt) and target.vision is None:
            raise SpecdecError(f"{target.info.name} reads no images. Use a vision-language target.")
        require_known_tokens(settings, target.info.vocab_size)
        if settings.stop and target.tokenizer is None:
            raise SpecdecError("Stop strings need the target's tokenizer. Save it beside the weights.")
        if settings.schema:
            _ = target.grammars  # Not every target can follow a schema.
        if target.hybrid and plan_for(settings, self.parts).tree_nodes:
            raise SpecdecError("A target with recurrent layers cannot verify a tree. Leave out --tree-nodes.")
        if cache_tokens and (length := min(len(prompt) + settings.max_new_tokens, target.context)) > cache_tokens:
            raise SpecdecError(
                f"A prompt and its longest answer have {length} tokens, and the KV cache holds {cache_tokens}. "
                "Raise cache_tokens, or lower max_new_tokens."
            )

    def _stream(
        self, prompts: Sequence[Sequence[int]], settings: Sequence[RequestParams], keep_going: bool
    ) -> Iterator[Update]:
        start, outbox = time.perf_counter(), deque[Update]()
        copies = (with_images(ids, images_of(ids)) for ids in prompts)
        coming = (Request(ids, settings[number], number, start, outbox) for number, ids in enumerate(copies))
        unfinished, left = set[Request](), len(prompts)
        try:
            while unfinished or left:
                # A prefill reads all the weights, so a large batch lets a few rows fall free first.
                free = settings[0].batch_size - len(unfinished)
                if left and not outbox and free >= min(max(1, settings[0].batch_size // REFILL_SHARE), left):
                    requests = list(islice(coming, free))
                    unfinished.update(requests)
                    self._added.extend(list(filter(self._prepared_or_failed, requests)))
                    left -= len(requests)
                update = self._next(outbox)
                if update.finish:
                    unfinished.remove(update.request)
                    error = update.answer.error
                    if error and not (keep_going and isinstance(error, SchemaError)):
                        raise error
                    if not (unfinished or left):
                        self.save_lookups()
                yield update
        finally:
            for request in unfinished:
                self.abort(request)

    def _prepared_or_failed(self, request: Request) -> bool:
        """Prepare a request and return True, or end it with the error of its schema."""
        try:
            self.prepare(request)
        except SchemaError as error:
            request.fail(error)
            request.deliver()
        return request.prepared

    def _next(self, outbox: deque[Update]) -> Update:
        """Wait for an update, and step the engine meanwhile if no other thread does."""
        while not outbox:
            # A step's error reaches the requests that it ended through their outboxes, and these may not be ours.
            with self._turn(unless=outbox) as taken, suppress(Exception):
                if taken:
                    self._step()
        return outbox.popleft()

    @contextmanager
    def _turn(self, unless: Sequence[object] = ()) -> Iterator[bool]:
        """Wait for sole use of the engine. Yields False, and takes no turn, if `unless` gets an entry first."""
        with self._changed:
            self._changed.wait_for(lambda: unless or not self._busy)
            taken = not unless
            self._busy |= taken
        try:
            yield taken
        finally:
            if taken:
                with self._changed:
                    self._drop_aborted()
                    self._busy = False
                    self._changed.notify_all()

    def _step(self) -> list[Update]:
        try:
            with self._no_gradients():
                core = self._started()
                for request in self._arrivals():
                    self._open[request] = None
                    core.add(request)
                updates = [self._deliver(update.request) for update in core.step(self.timing)]
            for request in list(self._open) if self._recovery.active else ():
                if self._recovery.is_suspect(request) and self._recovery.acquit(request):
                    self._close(request)
                    self._added.appendleft(request)
            return updates
        except BaseException as error:
            self._start_over(error)
            raise

    def _arrivals(self) -> list[Request]:
        """Take the queued requests that may join this step: all, or after a failed step one suspect at a time."""
        if not self._recovery.active:
            return [self._added.popleft() for _ in range(len(self._added))]
        if self._open:
            return []
        suspect = next(filter(self._recovery.is_suspect, list(self._added)))
        self._unqueue(suspect)
        return [suspect]

    def _unqueue(self, request: Request) -> None:
        """Take a request out of the queue, to which other threads may be appending."""
        queued = [self._added.popleft() for _ in range(len(self._added))]
        self._added.extendleft(other for other in reversed(queued) if other is not request)

    def _deliver(self, request: Request) -> Update:
        if request.answer.finish:
            self._open.pop(request, None)
            self._recovery.forget(request)
        return request.deliver()

    def _close(self, request: Request) -> None:
        """Take an unfinished request out of the core."""
        assert self._core is not None
        del self._open[request]
        self._core.scheduler.remove(request)

    def _drop_aborted(self) -> None:
        while self._aborted:
            request = self._aborted.popleft()
            self._recovery.forget(request)
            if request in self._open:
                self._close(request)
            else:
                self._unqueue(request)

    def _start_over(self, error: BaseException) -> None:
        """Free the buffers after a failed step, fail the requests that caused it, and queue the others again."""
        plan = self._core.scheduler.plan if self._core else None
        stepped = list(self._open) or [self._added.popleft() for _ in range(len(self._added))]
        self._core, self._open = None, {}
        batch = [request for request in stepped if plan_for(request.settings, self.parts) == plan] or stepped
        if isinstance(error, Exception):
            for request in self._recovery.blame(batch):
                request.fail(error)
        else:
            for request in batch:
                request.fail(SpecdecError("Another call was interrupted in a step that this one shared. Ask again."))
        for request in reversed(stepped):
            if request.answer.finish and self.options.keep_taps is not None and isinstance(error, Exception):
                request.fail(error)  # Its states may be missing.
            if request.has_news:
                self._deliver(request)
            if not request.answer.finish:
                if request.matcher is not None:
                    request.matcher.restart(request.answer.token_ids)
                self._added.appendleft(request)

    def _started(self, blocks: int | None = None) -> EngineCore:
        """The core, which is built on first use: with `blocks` if given, unless the cache has a set size."""
        if self._core is None:
            first = min(FIRST_CACHE_TOKENS, FIRST_CACHE_BYTES // self.target.cache_bytes_per_token)
            blocks = blocks_for(self.options.cache_tokens or 0) or blocks or blocks_for(first)
            self._core = EngineCore(self.target, self.parts, self.options, self.graphs, blocks)
        return self._core

    def _no_gradients(self) -> AbstractContextManager[Any]:
        # Compiled code mutates its inputs, which torch supports best outside inference mode.
        return torch.no_grad() if self.graphs else torch.inference_mode()
