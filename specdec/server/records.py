"""What the server keeps of finished requests: counters under vLLM's names, and the log that training reads."""

import asyncio
import collections
import json
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from specdec.engine.requests import RequestOutput
from specdec.errors import first_line
from specdec.prompts.chat import Chat
from specdec.prompts.served_fields import KNOWN
from specdec.server.jobs import Job

log = logging.getLogger(__name__)

WAIT_SECONDS, MOST_UNWRITTEN = 1.0, 256
"""An answer waits so long for its line in the log. With so many lines still to write, further ones are dropped."""


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        self._prompt = Counter("vllm:prompt_tokens", "Tokens of prompts.", registry=own)
        self._generated = Counter("vllm:generation_tokens", "Tokens of answers.", registry=own)
        self._rounds = Counter("vllm:spec_decode_num_drafts", "Rounds.", registry=own)
        self._drafted = Counter("vllm:spec_decode_num_draft_tokens", "Drafted tokens.", registry=own)
        self._accepted = Counter("vllm:spec_decode_num_accepted_tokens", "Accepted tokens.", registry=own)
        self._by_position = Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted tokens by position.", ["position"], registry=own
        )
        self.running = Gauge("vllm:num_requests_running", "Answers that the engine is writing.", registry=own)
        self.waiting = Gauge("vllm:num_requests_waiting", "Requests that wait for their turn.", registry=own)
        self.swaps = Gauge("specdec:head_swaps", "How often another head has been taken up.", registry=own)

    def count(self, answer: RequestOutput, drafting: bool) -> None:
        self._prompt.inc(len(answer.prompt_ids))
        self._generated.inc(len(answer.token_ids))
        rounds = list(answer.rounds) if drafting else []
        self._rounds.inc(len(rounds))
        self._drafted.inc(sum(each.drafted for each in rounds))
        self._accepted.inc(sum(each.accepted for each in rounds))
        ended_at, reaching = collections.Counter(each.accepted for each in rounds), len(rounds)
        for position in range(max((each.drafted for each in rounds), default=0)):
            reaching -= ended_at[position]
            self._by_position.labels(position).inc(reaching)


class RequestLog:
    """Appends a line for each answered prompt, in a thread. The file is opened each time, so it can be rotated."""

    def __init__(self, path: Path, target: str) -> None:
        self._path, self._target = path, target
        self._thread, self._unwritten = ThreadPoolExecutor(1, "request-log"), set[asyncio.Future[None]]()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._append([])

    async def record(self, job: Job, response: dict[str, Any], chat: Chat) -> None:
        """Log a finished request. A full or stalled disk loses the line, with a warning, and never the answer."""
        if len(self._unwritten) >= MOST_UNWRITTEN:
            log.warning("A request is missing from %s, as the disk does not keep up.", self._path)
            return
        writing = asyncio.wrap_future(self._thread.submit(self._write, job, response, chat))
        self._unwritten.add(writing)
        writing.add_done_callback(self._unwritten.discard)
        await asyncio.wait([writing], timeout=WAIT_SECONDS)

    def close(self) -> None:
        """Wait for the lines that are still to be written."""
        self._thread.shutdown()

    def _write(self, job: Job, response: dict[str, Any], chat: Chat) -> None:
        try:
            self._append(self._rows(job, response, chat))
        except Exception as error:
            log.warning("A request is missing from %s: %s", self._path, first_line(error))

    def _rows(self, job: Job, response: dict[str, Any], chat: Chat) -> Iterator[dict[str, Any]]:
        count, fields = job.choices_per_prompt, job.fields
        for first in range(0, len(job.requests), count):
            request, choices = job.requests[first], response["choices"][first : first + count]
            asked = fields | {"seed": request.settings.seed}
            if not job.is_chat and not isinstance(job.fields["prompt"], str):
                asked |= {"prompt": chat.tokenizer.decode(request.prompt_ids), "add_special_tokens": False}
            yield {
                "timestamp": datetime.fromtimestamp(job.created, UTC).isoformat(),
                "endpoint": "/v1/chat/completions" if job.is_chat else "/v1/completions",
                "request": asked,
                "response": {
                    "id": response["id"],
                    "model": self._target,  # Training knows an answer's author by this, whatever clients call it.
                    "choices": [choice | {"index": index} for index, choice in enumerate(choices)],
                },
            }
            # The later prompts of a list repeat only what shapes their answers, and not the likes of `metadata`.
            fields = {name: fields[name] for name in ("model", "n", *KNOWN) if name in fields}

    def _append(self, rows: Iterable[dict[str, Any]]) -> None:
        with open(self._path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            # A kill or a full disk may have cut the last line, which must not spoil the next one too.
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")
            for row in rows:
                file.write(json.dumps(row).encode() + b"\n")
