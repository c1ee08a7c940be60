"""The engine's public interface: add, abort and step requests, from any number of threads."""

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
from specdec.engine.core import EngineCore, EngineOptions, Timing, make_draft_plan, max_draft_depth
from specdec.engine.recovery import Recovery
from specdec.engine.requests import Request, RequestOutput, RequestParams, Update
from specdec.engine.scheduler import REFILL_DIVISOR
from specdec.engine.validation import validate_request
from specdec.errors import SpecdecError
from specdec.ops.kv_cache import blocks_for
from specdec.support.detokenizer import Detokenizer
from specdec.support.images import images_of, with_images
from specdec.target.grammar import SchemaError
from specdec.target.model import Target

log = logging.getLogger(__name__)

FIRST_CACHE_TOKENS = 8192
FIRST_CACHE_BYTES = 2**28
"""A KV cache that may grow starts at the smaller of these, which leaves room for some prefixes."""


class Engine:
    """Generates token ids with continuous batching, keeping its KV cache and graphs between calls.

    `drafter` is one proposer, several that form a mix, or None for plain decoding. `options` are
    the fields of `EngineOptions`. The engine has no thread of its own: whichever caller is waiting
    for tokens steps it, on behalf of all of them.
    """

    def __init__(
        self, target: Target, drafter: Proposer | Sequence[Proposer] | None = None, **options: Any
    ) -> None:
        self.target = target
        self.options = EngineOptions(**options)
        self.timing = Timing()
        """The time of all steps since a caller last replaced this object."""
        if isinstance(drafter, Sequence):
            self._set_proposers(list(drafter))
        else:
            self._set_proposers([] if drafter is None else [drafter])
        self._core: EngineCore | None = None
        self._active: dict[Request, None] = {}
        """The unfinished requests in the core, as an ordered set."""
        self._queued: deque[Request] = deque()
        """The requests that have yet to be handed to the core. Any thread may append to it."""
        self._aborted: deque[Request] = deque()
        self._recovery = Recovery()
        self._turn_ended = threading.Condition()
        self._busy = False

    def _set_proposers(self, proposers: list[Proposer]) -> None:
        """Store the proposers, and decide whether rounds can run as CUDA graphs with them."""
        self.proposers = proposers
        self.graphs = self.target.backend == "triton"
        host_reads = [self.target.host_read]
        host_reads += [
            proposer.host_read for proposer in proposers if not isinstance(proposer, Lookup)
        ]
        reason = next(filter(None, host_reads), None)
        if self.graphs and reason:
            log.warning("Decoding without CUDA graphs, which is slower: %s.", reason)
            self.graphs = False

    @property
    def idle(self) -> bool:
        """Whether no request is queued or unfinished."""
        return not (self._active or self._queued)

    @property
    def mode(self) -> str:
        """How rounds are executed: `cuda-graphs`, `tuned` or `eager`."""
        if self.graphs:
            return "cuda-graphs"
        return "tuned" if self.target.tuned else "eager"

    @property
    def blocks_in_use(self) -> int:
        """The number of KV cache blocks that requests hold, without those that are only cached."""
        return self._core.scheduler.pool.num_used if self._core else 0

    def draft_size(self, settings: RequestParams) -> int:
        """Return the most draft tokens that one round can accept under these parameters."""
        return max_draft_depth(self.proposers, settings.draft_tokens)

    def prepare(self, request: Request) -> None:
        """Give a validated request its grammar matcher and its stop-string detokenizer.

        Compiling a schema may take long, so this is never done within a step.
        """
        params = request.params
        if params.grammar:
            request.matcher = self.target.grammars.grammar_matcher(params.grammar)
        elif params.schema:
            request.matcher = self.target.grammars.matcher(params.schema, request.prompt_ids)
        if params.stop:
            request.text = Detokenizer(self.target.tokenizer, request.prompt_ids, params.stop)
        request.prepared = True

    def add(self, request: Request) -> None:
        """Queue a request for the next step, validating it if need be, without blocking."""
        if not request.prepared:
            self.require_servable(request.prompt_ids, request.params)
            self.prepare(request)
        self._queued.append(request)

    def abort(self, request: Request) -> None:
        """Abort a request and free its blocks: at once, or when the current step has ended."""
        self._aborted.append(request)
        with self._turn_ended:
            if not self._busy:
                with self._turn():
                    pass  # Every turn ends by dropping the aborted requests.

    def step(self) -> list[Update]:
        """Run one prefill or one round. Each update is returned and put in its request's outbox."""
        with self._turn():
            return self._step()

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        settings: RequestParams | Sequence[RequestParams],
        keep_going: bool = False,
    ) -> list[RequestOutput]:
        """Run all the prompts to completion, as `stream` does, and return the outputs in order."""
        updates = self.stream(prompts, settings, keep_going)
        outputs = {update.request.number: update.output for update in updates}
        return [outputs[index] for index in range(len(prompts))]

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        settings: RequestParams | Sequence[RequestParams],
        keep_going: bool = False,
    ) -> Iterator[Update]:
        """Generate for the prompts, and yield an update whenever an output grows.

        Closing or dropping the iterator aborts the unfinished requests. Each prompt may have its
        own `settings`; the batch size is then the first one's. A request's error is raised. With
        `keep_going`, a request whose own schema fails is yielded with its `error` instead, and the
        others go on.
        """
        all_params = [settings] * len(prompts) if isinstance(settings, RequestParams) else settings
        for prompt, params in zip(prompts, all_params, strict=True):
            self.require_servable(prompt, params)
        return self._stream(prompts, all_params, keep_going)

    def reserve(self, lengths: Sequence[int], settings: RequestParams) -> None:
        """Preallocate for prompts of these lengths, so that later calls keep buffers and graphs."""
        max_model_len = self.target.max_model_len
        totals = sorted(min(length + settings.max_new_tokens, max_model_len) for length in lengths)
        longest = totals[-settings.batch_size :]
        with self._turn(), self._no_gradients():
            core = self._ensure_core(num_blocks=1)
            core.reserve(make_draft_plan(settings, self.proposers), len(longest), longest[-1])
            if not self.options.cache_tokens:
                scratch = core.scheduler.scratch_slots
                core.scheduler.pool.grow(sum(blocks_for(total + scratch) for total in longest))

    def forget(self) -> None:
        """Drop all that earlier requests left: the prefix cache, statistics and proposer memory."""
        self.clear_prefix_cache()
        with self._turn():
            if self._core is not None:
                self._core.forget()
            for proposer in self.proposers:
                hooks_of(proposer).forget()

    def replace_proposers(self, proposers: Sequence[Proposer]) -> None:
        """Draft with these proposers from the next step on.

        Running requests are prefilled again, and continue where they were.
        """
        with self._turn():
            self._set_proposers(list(proposers))
            self._queued.extendleft(reversed(self._active))
            self._core = None
            self._active = {}

    def save_lookups(self) -> None:
        """Wait until the lookups' cache files hold every finished output."""
        for proposer in self.proposers:
            writer = proposer.cache if isinstance(proposer, Lookup) else None
            if writer:
                writer.flush()

    def clear_prefix_cache(self) -> None:
        """Evict every cached KV block that no request holds."""
        with self._turn():
            if self._core is not None:
                self._core.scheduler.pool.clear()

    def require_servable(self, prompt: Sequence[int], settings: RequestParams) -> None:
        """Raise a `SpecdecError` if this engine cannot serve the prompt with these parameters."""
        plan = make_draft_plan(settings, self.proposers)
        validate_request(prompt, settings, plan, self.target, self.options.cache_tokens)

    def _stream(
        self,
        prompts: Sequence[Sequence[int]],
        all_params: Sequence[RequestParams],
        keep_going: bool,
    ) -> Iterator[Update]:
        """Yield the updates of validated prompts, keeping up to a batch of them in the engine."""
        start = time.perf_counter()
        outbox: deque[Update] = deque()
        pending = (
            Request(with_images(ids, images_of(ids)), all_params[index], index, start, outbox)
            for index, ids in enumerate(prompts)
        )
        num_pending = len(prompts)
        unfinished: set[Request] = set()
        try:
            while unfinished or num_pending:
                batch_size = all_params[0].batch_size
                free_rows = batch_size - len(unfinished)
                # A prefill reads all the weights, so a large batch waits until a few rows are free.
                min_refill = min(max(1, batch_size // REFILL_DIVISOR), num_pending)
                if num_pending and not outbox and free_rows >= min_refill:
                    requests = list(islice(pending, free_rows))
                    unfinished.update(requests)
                    self._queued.extend(list(filter(self._try_prepare, requests)))
                    num_pending -= len(requests)
                update = self._wait_for_update(outbox)
                if update.finish:
                    unfinished.remove(update.request)
                    error = update.output.error
                    if error and not (keep_going and isinstance(error, SchemaError)):
                        raise error
                    if not (unfinished or num_pending):
                        self.save_lookups()
                yield update
        finally:
            for request in unfinished:
                self.abort(request)

    def _try_prepare(self, request: Request) -> bool:
        """Prepare a request and return True, or on a schema error fail it and return False."""
        try:
            self.prepare(request)
        except SchemaError as error:
            request.fail(error)
            request.deliver()
        return request.prepared

    def _wait_for_update(self, outbox: deque[Update]) -> Update:
        """Return the next update in `outbox`, stepping the engine for it unless others do."""
        while not outbox:
            # A step's error goes to the outboxes of the requests that it ended, which may belong to
            # other callers.
            with self._turn(unless=outbox) as has_turn, suppress(Exception):
                if has_turn:
                    self._step()
        return outbox.popleft()

    @contextmanager
    def _turn(self, unless: Sequence[object] = ()) -> Iterator[bool]:
        """Wait for exclusive use of the engine, and yield True; drop aborted requests on exit.

        If `unless` becomes non-empty first, yield False without taking a turn.
        """
        with self._turn_ended:
            self._turn_ended.wait_for(lambda: unless or not self._busy)
            has_turn = not unless
            self._busy |= has_turn
        try:
            yield has_turn
        finally:
            if has_turn:
                with self._turn_ended:
                    self._drop_aborted()
                    self._busy = False
                    self._turn_ended.notify_all()

    def _step(self) -> list[Update]:
        """Hand queued requests to the core, step it, and deliver the updates. Needs the turn."""
        try:
            with self._no_gradients():
                core = self._ensure_core()
                for request in self._take_queued():
                    self._active[request] = None
                    core.add(request)
                updates = [self._deliver(update.request) for update in core.step(self.timing)]
            if self._recovery.active:
                self._requeue_cleared_suspects()
            return updates
        except BaseException as error:
            self._reset_after_failure(error)
            raise

    def _requeue_cleared_suspects(self) -> None:
        """Queue again each suspect of a failed step that has since completed a round alone."""
        for request in list(self._active):
            if self._recovery.is_suspect(request) and self._recovery.try_clear(request):
                self._remove_from_core(request)
                self._queued.appendleft(request)

    def _take_queued(self) -> list[Request]:
        """Dequeue the requests for this step: all, or after a failed step one suspect at a time."""
        if not self._recovery.active:
            return self._drain_queue()
        if self._active:
            return []
        suspect = next(filter(self._recovery.is_suspect, list(self._queued)))
        self._unqueue(suspect)
        return [suspect]

    def _drain_queue(self) -> list[Request]:
        """Remove and return the requests queued so far, while other threads may be appending."""
        return [self._queued.popleft() for _ in range(len(self._queued))]

    def _unqueue(self, request: Request) -> None:
        """Remove one request from the queue, while other threads may be appending."""
        queued = self._drain_queue()
        self._queued.extendleft(other for other in reversed(queued) if other is not request)

    def _deliver(self, request: Request) -> Update:
        """Put a request's new tokens in its outbox, and stop tracking it if it has finished."""
        if request.output.finish:
            self._active.pop(request, None)
            self._recovery.forget(request)
        return request.deliver()

    def _remove_from_core(self, request: Request) -> None:
        """Take an unfinished request out of the core, which frees its blocks."""
        assert self._core is not None
        del self._active[request]
        self._core.scheduler.remove(request)

    def _drop_aborted(self) -> None:
        """Remove the aborted requests from the core or from the queue."""
        while self._aborted:
            request = self._aborted.popleft()
            self._recovery.forget(request)
            if request in self._active:
                self._remove_from_core(request)
            else:
                self._unqueue(request)

    def _reset_after_failure(self, error: BaseException) -> None:
        """Discard the core after a failed step, fail the requests at fault, requeue the rest."""
        plan = self._core.scheduler.plan if self._core else None
        stepped = list(self._active) or self._drain_queue()
        self._core = None
        self._active = {}
        batch = [
            request
            for request in stepped
            if make_draft_plan(request.params, self.proposers) == plan
        ]
        batch = batch or stepped
        if isinstance(error, Exception):
            for request in self._recovery.blame(batch):
                request.fail(error)
        else:
            message = "Another call was interrupted in a step that this one shared. Try again."
            for request in batch:
                request.fail(SpecdecError(message))
        keeps_states = self.options.keep_aux_layers is not None
        for request in reversed(stepped):
            if request.output.finish and keeps_states and isinstance(error, Exception):
                request.fail(error)  # Its hidden states may be missing.
            if request.has_update:
                self._deliver(request)
            if not request.output.finish:
                if request.matcher is not None:
                    request.matcher.restart(request.output.token_ids)
                self._queued.appendleft(request)

    def _ensure_core(self, num_blocks: int | None = None) -> EngineCore:
        """Return the core, building it on first use.

        Its KV cache has the size in the options, or else `num_blocks`, or else a default size.
        """
        if self._core is None:
            tokens_by_bytes = FIRST_CACHE_BYTES // self.target.cache_bytes_per_token
            default_blocks = blocks_for(min(FIRST_CACHE_TOKENS, tokens_by_bytes))
            num_blocks = blocks_for(self.options.cache_tokens or 0) or num_blocks or default_blocks
            self._core = EngineCore(
                self.target, self.proposers, self.options, self.graphs, num_blocks
            )
        return self._core

    def _no_gradients(self) -> AbstractContextManager[Any]:
        """Return `torch.no_grad()` with CUDA graphs, and `torch.inference_mode()` otherwise."""
        # Compiled code mutates its inputs, which torch supports best outside inference mode.
        return torch.no_grad() if self.graphs else torch.inference_mode()
