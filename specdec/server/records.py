"""What the server keeps of finished requests: counters under vLLM's names, and the log that training reads."""

import json
import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from specdec.engine.requests import Answer
from specdec.errors import first_line
from specdec.prompts.chat import Chat
from specdec.server.jobs import Job

log = logging.getLogger(__name__)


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

    def count(self, answer: Answer, drafting: bool) -> None:
        self._prompt.inc(len(answer.prompt_ids))
        self._generated.inc(len(answer.token_ids))
        rounds = list(answer.rounds) if drafting else []
        self._rounds.inc(len(rounds))
        self._drafted.inc(sum(each.drafted for each in rounds))
        self._accepted.inc(sum(each.accepted for each in rounds))
        for position in range(max((each.drafted for each in rounds), default=0)):
            self._by_position.labels(position).inc(sum(each.accepted > position for each in rounds))


class RequestLog:
    """A line for each answer. The file is opened for each request, so it can be rotated at any time."""

    def __init__(self, path: Path, target: str) -> None:
        self._path, self._target = path, target
        path.parent.mkdir(parents=True, exist_ok=True)
        self._append("")

    def write(self, job: Job, response: dict[str, Any], chat: Chat) -> None:
        lines = []
        for request, choice in zip(job.requests, response["choices"], strict=True):
            asked = job.fields | {"seed": request.settings.seed}
            if not job.is_chat and not isinstance(asked["prompt"], str):
                asked |= {"prompt": chat.tokenizer.decode(request.prompt_ids), "add_special_tokens": False}
            row = {
                "timestamp": datetime.fromtimestamp(job.created, UTC).isoformat(),
                "endpoint": "/v1/chat/completions" if job.is_chat else "/v1/completions",
                "request": asked,
                # Training knows an answer's author by this name, whatever the clients call it.
                "response": {"id": response["id"], "model": self._target, "choices": [choice | {"index": 0}]},
            }
            lines.append(json.dumps(row) + "\n")
        try:
            self._append("".join(lines))
        except OSError as error:
            log.warning("A request is missing from %s: %s", self._path, first_line(error))

    def _append(self, text: str) -> None:
        with open(self._path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            # A kill or a full disk may have cut the last line, which must not spoil this one too.
            cut = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * bool(cut) + text.encode())
