"""Record finished requests: Prometheus metrics under vLLM's names, and the log for training."""

import asyncio
import collections
import json
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from specdec.engine.requests import RequestOutput
from specdec.errors import first_line
from specdec.prompts.chat import Chat
from specdec.prompts.served_fields import SAMPLING_FIELDS
from specdec.server.jobs import Job

log = logging.getLogger(__name__)

WAIT_SECONDS = 1.0
"""A response waits at most this long for its line in the log to be written."""
MAX_PENDING_WRITES = 256
"""While this many requests are still to be logged, further ones are left out of the log."""


class Metrics:
    """The server's Prometheus counters and gauges, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = partial(Counter, registry=self.registry)
        gauge = partial(Gauge, registry=self.registry)
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens.")
        self._generated_tokens = counter("vllm:generation_tokens", "Generated tokens.")
        self._rounds = counter("vllm:spec_decode_num_drafts", "Rounds.")
        self._draft_tokens = counter("vllm:spec_decode_num_draft_tokens", "Drafted tokens.")
        self._accepted_tokens = counter("vllm:spec_decode_num_accepted_tokens", "Accepted tokens.")
        self._accepted_by_position = counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Accepted tokens by position.",
            ["position"],
        )
        self.running = gauge("vllm:num_requests_running", "Requests that the engine is running.")
        self.waiting = gauge("vllm:num_requests_waiting", "Requests that wait for their turn.")
        self.swaps = gauge("specdec:head_swaps", "How often a new head has been swapped in.")

    def record(self, output: RequestOutput, has_drafter: bool) -> None:
        """Count a finished or aborted request's tokens, and with a drafter its rounds too."""
        self._prompt_tokens.inc(len(output.prompt_ids))
        self._generated_tokens.inc(len(output.token_ids))
        # A copy, since the engine's thread may still be adding to an aborted request's rounds.
        rounds = list(output.rounds) if has_drafter else []
        drafted = [round_.drafted for round_ in rounds]
        accepted = [round_.accepted for round_ in rounds]
        self._rounds.inc(len(rounds))
        self._draft_tokens.inc(sum(drafted))
        self._accepted_tokens.inc(sum(accepted))
        rounds_ending_at = collections.Counter(accepted)
        num_accepting = len(rounds)
        for position in range(max(drafted, default=0)):
            num_accepting -= rounds_ending_at[position]
            self._accepted_by_position.labels(position).inc(num_accepting)


class RequestLog:
    """A JSON Lines log with a line for each completed prompt, written in a background thread.

    The file is opened for each write, so it can be rotated. `target` is logged as the model's name.
    """

    def __init__(self, path: Path, target: str) -> None:
        self._path = path
        self._target_name = target
        self._writer_thread = ThreadPoolExecutor(1, "request-log")
        self._pending_writes = set[asyncio.Future[None]]()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._append([])  # So that a file that cannot be written is reported at startup.

    async def record(self, job: Job, response: dict[str, Any], chat: Chat) -> None:
        """Log a finished job and its response, waiting up to `WAIT_SECONDS` for the write.

        A full or stalled disk loses the line, with a warning, but never fails the request.
        """
        if len(self._pending_writes) >= MAX_PENDING_WRITES:
            log.warning("A request is missing from %s, as the disk does not keep up.", self._path)
            return
        write = asyncio.wrap_future(self._writer_thread.submit(self._write, job, response, chat))
        self._pending_writes.add(write)
        write.add_done_callback(self._pending_writes.discard)
        await asyncio.wait([write], timeout=WAIT_SECONDS)

    def close(self) -> None:
        """Wait for the lines that are still to be written."""
        self._writer_thread.shutdown()

    def _write(self, job: Job, response: dict[str, Any], chat: Chat) -> None:
        """Append a job's rows to the file, and turn any error into a warning."""
        try:
            self._append(self._rows(job, response, chat))
        except Exception as error:
            log.warning("A request is missing from %s: %s", self._path, first_line(error))

    def _rows(self, job: Job, response: dict[str, Any], chat: Chat) -> Iterator[dict[str, Any]]:
        """Yield a log row for each of a job's prompts: the request, its seed and its choices."""
        fields = job.fields
        for start in range(0, len(job.requests), job.choices_per_prompt):
            request = job.requests[start]
            choices = response["choices"][start : start + job.choices_per_prompt]
            logged_request = fields | {"seed": request.params.seed}
            if not job.is_chat and not isinstance(job.fields["prompt"], str):
                logged_request["prompt"] = chat.tokenizer.decode(request.prompt_ids)
                logged_request["add_special_tokens"] = False
            yield {
                "timestamp": datetime.fromtimestamp(job.created, UTC).isoformat(),
                "endpoint": "/v1/chat/completions" if job.is_chat else "/v1/completions",
                "request": logged_request,
                "response": {
                    "id": response["id"],
                    # Training identifies a completion's author by this, whatever clients call it.
                    "model": self._target_name,
                    "choices": [choice | {"index": index} for index, choice in enumerate(choices)],
                },
            }
            # Later prompts repeat only what affects their completions, not the likes of `metadata`.
            repeated_names = ("model", "n", *SAMPLING_FIELDS)
            fields = {name: fields[name] for name in repeated_names if name in fields}

    def _append(self, rows: Iterable[dict[str, Any]]) -> None:
        """Append `rows` as JSON lines. A new file is readable only by its owner."""
        with open(self._path, "a+b", opener=partial(os.open, mode=0o600)) as file:
            # A kill or a full disk may have cut the last line, which must not spoil the next one.
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")
            for row in rows:
                file.write(json.dumps(row).encode() + b"\n")
