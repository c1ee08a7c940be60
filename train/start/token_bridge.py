"""Spell a new target's tokens in those of the old target that a head was trained for."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.support.detokenizer import REPLACEMENT_CHARACTER
from specdec.target.model import Target

MISSING = -1
LEAD_IN = "\0"
"""Put before a token's text, it keeps a tokenizer from adding a space, and merges with nothing."""


class Alignment(NamedTuple):
    """A text in the old target's tokens, and where they line up with the new target's."""

    old_tokens: list[int]
    old_positions: Tensor
    """For each new token, the position of its last old piece, or `MISSING` if it has none."""


class TokenBridge:
    """Translates from the new target's tokenizer to the old one's, which may be the same.

    The vocabulary sizes are those of the models, which may have more rows than there are tokens.
    `stop_tokens` are the new target's.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        stop_tokens: Sequence[int],
        old_tokenizer: Any,
        old_vocab_size: int,
    ) -> None:
        if tokenizer.get_vocab() == old_tokenizer.get_vocab():
            spellings = [[token] for token in range(min(vocab_size, old_vocab_size))]
        else:
            spellings = _spell(tokenizer, vocab_size, stop_tokens, old_tokenizer, old_vocab_size)
        self.spellings = spellings + [[]] * (vocab_size - len(spellings))
        """For each new token, its pieces: the old ones that spell it. It may have none."""

    @classmethod
    def between(cls, target: Target, old_target: Target) -> "TokenBridge":
        """Return the bridge between two loaded targets. Raises if the old one has no tokenizer."""
        if old_target.tokenizer is None:
            raise SpecdecError(
                f"{old_target.info.name} has no tokenizer, which mapping its head needs. "
                "Name a complete copy of it with --head.init_target."
            )
        return cls(
            target.tokenizer,
            target.info.vocab_size,
            target.stop_tokens,
            old_target.tokenizer,
            old_target.info.vocab_size,
        )

    def align(self, tokens: Sequence[int]) -> Alignment:
        """Spell the new target's `tokens`, one by one, and say where each ends."""
        spellings = [self.spellings[token] for token in tokens]
        ends = accumulate(map(len, spellings))
        old_positions = [
            end - 1 if pieces else MISSING for pieces, end in zip(spellings, ends, strict=True)
        ]
        return Alignment(list(chain.from_iterable(spellings)), torch.tensor(old_positions))

    def pieces(self, index: int) -> Tensor:
        """Return each new token's first (0) or last (-1) piece, or `MISSING` if it has none."""
        return torch.tensor([pieces[index] if pieces else MISSING for pieces in self.spellings])

    def is_shared(self) -> Tensor:
        """Return, for each new token, whether the old vocabulary has it as one token."""
        return torch.tensor([len(pieces) == 1 for pieces in self.spellings])


def _spell(
    tokenizer: Any,
    vocab_size: int,
    stop_tokens: Sequence[int],
    old_tokenizer: Any,
    old_vocab_size: int,
) -> list[list[int]]:
    """Return the old tokens that spell each token of `tokenizer`.

    Where the old vocabulary lacks it, a stop token is the old end of text, and any other special
    token, or part of a character, is left out.
    """
    old_texts = _token_texts(old_tokenizer, old_vocab_size)
    old_id_by_text = {text: token for token, text in enumerate(old_texts) if text}
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    spellings = []
    lacking = {}
    for token, text in enumerate(_token_texts(tokenizer, vocab_size)):
        if text in old_id_by_text:
            spellings.append([old_id_by_text[text]])
        elif token in stop_tokens and old_tokenizer.eos_token_id is not None:
            spellings.append([old_tokenizer.eos_token_id])
        else:
            spellings.append([])
            if token not in special and REPLACEMENT_CHARACTER not in text:
                lacking[token] = LEAD_IN + text
    if not lacking:
        return spellings
    encoding = old_tokenizer(
        list(lacking.values()), add_special_tokens=False, return_offsets_mapping=True
    )
    rows = zip(lacking, encoding["input_ids"], encoding["offset_mapping"], strict=True)
    for token, ids, offsets in rows:
        ends = (end for _, end in offsets)
        spellings[token] = [old for old, end in zip(ids, ends, strict=True) if end > len(LEAD_IN)]
    return spellings


def _token_texts(tokenizer: Any, vocab_size: int) -> list[str]:
    """Return the text of each token, as it reads in the middle of a sentence.

    A token for part of a character has no text. It gets the replacement character and its name,
    which is the same in tokenizers of the same kind.
    """
    token_ids = range(min(len(tokenizer), vocab_size))
    # Decoded alone, a token could lose its leading space.
    context = tokenizer.encode("a", add_special_tokens=False)
    options = {"clean_up_tokenization_spaces": False}
    start = len(tokenizer.decode(context, **options))
    decoded = tokenizer.batch_decode([[*context, token] for token in token_ids], **options)
    names = tokenizer.convert_ids_to_tokens(list(token_ids))
    return [
        f"{REPLACEMENT_CHARACTER}{name}" if REPLACEMENT_CHARACTER in text else text[start:]
        for text, name in zip(decoded, names, strict=True)
    ]
