"""The decoding loop: draft, run the target once on the draft, and choose tokens as usual.

Each token is chosen from the target's logits just as plain `generate` would choose it. The draft
only decides whether the next position's logits are already there. So logits processors, stopping
criteria, the streamer and the random generator all see the calls that they would see without it.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from .head import Drafter
from .target import Target


class Completion:
    """The sequence so far, which grows by one token for each row of the target's logits."""

    def __init__(
        self,
        input_ids: Tensor,
        config: GenerationConfig,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        streamer: Any,
    ) -> None:
        self.input_ids = input_ids
        """The prompt and the tokens after it, [1, length]."""
        self.config = config
        self.is_finished = False
        as_dict = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if as_dict and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if as_dict and config.output_logits else None
        self._logits_processor = logits_processor
        self._stopping_criteria = stopping_criteria
        self._streamer = streamer

    def extend(self, logits: Tensor, draft: list[int]) -> int:
        """Choose tokens for as long as they equal the `draft`, and one more. Return how many.

        `logits` has a row for the position before each draft token, and one after the last.
        """
        for index, draft_token in enumerate(draft):
            token = self._append(logits[index, None])
            if self.is_finished or token != draft_token:
                return index + 1
        self._append(logits[-1:])
        return len(draft) + 1

    def _append(self, logits: Tensor) -> int:
        """Choose the next token from `logits` [1, V], stream it, and check whether to stop."""
        logits = logits.to(self.input_ids.device, torch.float32, copy=True)
        scores = self._logits_processor(self.input_ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if self.config.do_sample:
            token = torch.multinomial(scores.softmax(-1), 1)[0]
        else:
            token = scores.argmax(-1)
        self.input_ids = torch.cat([self.input_ids, token[None]], -1)
        self.is_finished = bool(self._stopping_criteria(self.input_ids, self.scores))
        if self._streamer is not None:
            self._streamer.put(token.cpu())
        return int(token)


def decode(
    completion: Completion,
    target: Target,
    drafter: Drafter,
    draft_tokens: int,
    attention_mask: Tensor | None,
) -> None:
    """Extend `completion` until it is finished, with at most `draft_tokens` drafted in a round."""
    logits, aux_states = target.prefill(completion.input_ids, completion.config)
    prompt = completion.input_ids[0, -len(aux_states) :]
    if attention_mask is not None:
        # The head does not read padding. The last position always counts, as it gives the logits.
        is_read = attention_mask[0, -len(prompt) :].to("cpu", torch.bool, copy=True)
        is_read[-1] = True
        prompt, aux_states = prompt[is_read], aux_states[is_read]

    with target.allowing_rollback(draft_tokens):
        completion.extend(logits, [])
        # The head reads each position's states together with the token that follows it.
        next_tokens = torch.cat([prompt[1:], completion.input_ids[0, -1:]])
        while not completion.is_finished:
            input_ids = completion.input_ids
            limit = min(draft_tokens, completion.config.max_length - input_ids.shape[1] - 1)
            draft = drafter.draft(next_tokens, aux_states, limit) if limit > 0 else []
            with_draft = torch.cat([input_ids, input_ids.new_tensor([draft])], -1)
            logits, aux_states = target.verify(with_draft, len(draft) + 1)
            num_kept = completion.extend(logits, draft)
            target.commit(num_kept, num_rejected=len(draft) + 1 - num_kept)
            next_tokens, aux_states = completion.input_ids[0, -num_kept:], aux_states[:num_kept]
