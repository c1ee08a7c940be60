"""Hidden states from a vLLM that extracts them. Shapes: T positions, H width."""

import logging
import math
import re
import uuid
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from specdec.clients.answers import AnswerServer, ChatFor
from specdec.clients.connection import Unfinished
from specdec.clients.state_files import take_states
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.errors import SpecdecError
from specdec.target.model import FINAL, STATES_DTYPE, Target

log = logging.getLogger(__name__)

LABEL = re.compile(r"layers-(\d+(?:-\d+)*)")
"""vLLM's files do not name their layers, so our command puts them in the name of their folder."""
CHECK_TEXT = "A small head guesses the next few words, and the large model checks them all in 1 pass: def f(x): x + 1"
CHECK_TOKENS, COMPARED = 48, 5
TOLERANCE = 0.02
"""Of the spread of the logits. bfloat16's rounding of the largest logit comes on top."""
DECODING_TOLERANCE = 0.1
"""In nats a token. Rounding swaps only tokens that nearly tie, and only a few of them."""


class Extraction(NamedTuple):
    """What a server must hand over, and what turns that into the states that training reads."""

    target: Target
    norm: nn.Module
    taps: tuple[int, ...]
    longest: int
    """The most tokens of a request."""
    command: str
    """It starts such a server."""

    def states(self, layers: Tensor) -> Tensor:
        """[T, layers, H] to [T, (taps + 1) * H]: the features, and then the final state."""
        final = self.norm(layers[:, -1].float()).to(STATES_DTYPE)
        return torch.cat([layers[:, :-1].flatten(1).to(STATES_DTYPE), *[final] * (1 + (FINAL in self.taps))], 1)


def layer_ids(taps: tuple[int, ...], layers: int) -> list[int]:
    """To vLLM, the number after the last layer's is that layer's output, before the final norm."""
    return [*(tap for tap in taps if tap != FINAL), layers]


class StateServer(AnswerServer):
    tries_if_down = 1
    """So that a restart is always noticed, and the new server checked."""

    def __init__(self, url: str, model: str | None, extraction: Extraction) -> None:
        super().__init__(url, extraction.target.info, model)
        self.extraction, self._ids = extraction, layer_ids(extraction.taps, self.info.layers)

    def check(self) -> None:
        """The server has the right layers, and logits rebuilt from its states are those that it gives itself."""
        super().check()
        target, longest = self.extraction.target, self.extraction.longest
        if (self.card.get("max_model_len") or longest) < longest:
            raise self._misconfigured(f"takes {self.card['max_model_len']} tokens, and a sample may have {longest}")
        tokens = target.tokenizer.encode(CHECK_TEXT)[: min(CHECK_TOKENS, longest - 1)]
        reply, states = self._prefill(tokens, {"prompt_logprobs": COMPARED})
        if not self._require_stated_layers(self._path(reply)) and len(self._ids) > 1:
            log.warning(
                "%s does not say which layers it hands over, so only their number and the last one are checked. "
                "Make sure that they are %s.",
                *(self.url, self._ids),
            )
        if not self.info.mixes_streams:
            theirs = self.connection.ask(lambda: _log_probs(reply, len(tokens)), "prompt_logprobs")
            self._require_same_logits(states[:-1, -self.info.width :], theirs)
        self._require_sound_decoding(tokens[: len(tokens) // 2], len(tokens) // 2)

    def _require_sound_decoding(self, prompt: list[int], count: int) -> None:
        """Refuse a server whose greedy tokens are not those that its own prefill of the same text prefers.

        Extraction runs as speculation, under which some builds decode recurrent layers wrongly.
        """
        answer = self.answer(prompt, RequestParams(count, stop_tokens=()), seed=0).token_ids
        reply, _ = self._prefill(prompt + answer, {"prompt_logprobs": COMPARED})
        rows = self.connection.ask(lambda: _log_probs(reply, len(prompt + answer)), "prompt_logprobs")[-len(answer) :]
        shortfalls = [max(row.values()) - row.get(token, -math.inf) for row, token in zip(rows, answer, strict=True)]
        if fmean(shortfalls) > DECODING_TOLERANCE:
            raise SpecdecError(
                f"The server {self.url} decodes other tokens than its own prefill of the same text prefers, so a head "
                "would learn from corrupt answers. vLLM's CPU build does this for Mamba layers. Use a GPU build, or "
                "another release."
            )

    def read(self, tokens: list[int]) -> Tensor:
        """The states of all these tokens."""
        return self._prefill(tokens, {})[1]

    def answer(
        self,
        prompt: list[int],
        settings: RequestParams,
        seed: int,
        chat_for: ChatFor | None = None,
        with_states: bool = False,
    ) -> RequestOutput:
        """The server writes a file for every request, so one that is not wanted must still be deleted."""
        keys = {"request_id": uuid.uuid4().hex, "kv_transfer_params": {"include_output_tokens": with_states}}
        answer, reply = self.ask(prompt, settings, seed, keys)
        tokens = prompt + answer.token_ids[:-1] * with_states
        try:
            layers = self._layers(reply, tokens, str(keys["request_id"]))
        except Unfinished as fault:
            if not with_states:
                return answer
            log.warning("%s. That answer is kept, and its states are asked for again.", fault)
            return replace(answer, states=self.read(tokens))
        return replace(answer, states=self.extraction.states(layers)) if with_states else answer

    def _prefill(self, tokens: list[int], more: dict[str, Any]) -> tuple[Any, Tensor]:
        body = {"model": self.model, "prompt": tokens, "max_tokens": 1, "temperature": 0, "return_token_ids": True}

        def attempt() -> tuple[Any, Tensor]:
            name = uuid.uuid4().hex
            reply = self.post("v1/completions", body | more | {"request_id": name})
            return reply, self._layers(reply, tokens, name)

        reply, layers = self.connection.ask(attempt, "hidden states", tries_if_down=self.tries_if_down)
        return reply, self.extraction.states(layers)

    def _path(self, reply: Any) -> Path:
        if not (path := (reply.get("kv_transfer_params") or {}).get("hidden_states_path")):
            raise self._misconfigured("hands over no hidden states")
        if not Path(path).parent.is_dir():
            raise self._misconfigured(f"writes to {Path(path).parent}, which this machine must see under that path too")
        return Path(path)

    def _layers(self, reply: Any, tokens: list[int], request_id: str) -> Tensor:
        layers = take_states(self._path(reply), tokens, request_id)
        if layers.shape[1:] != (len(self._ids), self.info.width):
            count, width = layers.shape[1:]
            raise self._misconfigured(
                f"hands over {count} layers of width {width}, and not the layers {self._ids} of width {self.info.width}"
            )
        return layers

    def _require_stated_layers(self, path: Path) -> bool:
        """Whether the folder's name states them at all. No reply of vLLM's does."""
        stated = LABEL.fullmatch(path.parent.name)
        if stated and (ids := sorted(map(int, re.findall(r"\d+", stated[1])))) != self._ids:
            raise self._misconfigured(f"hands over the layers {ids}, and this head needs {self._ids}")
        return bool(stated)

    @torch.no_grad()
    def _require_same_logits(self, final: Tensor, theirs: list[dict[int, float]]) -> None:
        target = self.extraction.target
        logits = target.logits(final.to(target.device, target.dtype)).float().cpu()
        pairs = zip(logits.log_softmax(-1), theirs, strict=True)
        gap = torch.cat([ours[list(row)] - torch.tensor(list(row.values())) for ours, row in pairs]).abs().mean()
        allowed = (TOLERANCE * logits.std(-1) + logits.amax(-1).abs() * torch.finfo(STATES_DTYPE).eps / 2).mean()
        if not gap <= allowed:
            raise self._misconfigured(
                f"gives log-probabilities that differ by {gap:.2g} from those rebuilt from its states, where rounding "
                f"explains {allowed:.2g}. So its last layer id is not {self._ids[-1]}, or it has other weights or "
                f"another final norm than {self.info.name}"
            )
        log.info("%s answers as %s, and its states give its log-probabilities within %.2g.", self.url, self.model, gap)

    def _misconfigured(self, fault: str) -> SpecdecError:
        return SpecdecError(f"The server {self.url} {fault}. Start it with:\n{self.extraction.command}")


def _log_probs(reply: Any, length: int) -> list[dict[int, float]]:
    """For each position but the last, those of its likeliest next tokens and of the actual one."""
    rows = reply["choices"][0]["prompt_logprobs"]
    return [{int(token): float(each["logprob"]) for token, each in rows[at].items()} for at in range(1, length)]
