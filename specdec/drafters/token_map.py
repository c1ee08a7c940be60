"""How a draft model's tokens correspond to its target's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.target.info import TargetInfo
from specdec.target.serving_files import load_chat_files


class TokenMap(NamedTuple):
    read_as: Tensor
    """For each of the target's tokens, the one that the draft model reads."""
    own_ids: Tensor
    """The tokens that it may draft."""
    target_ids: Tensor
    """The same, as the target numbers them."""

    @classmethod
    def alike(cls, target_size: int, own_size: int) -> "TokenMap":
        """For one vocabulary, whose tables may be padded to different sizes."""
        shared = torch.arange(min(target_size, own_size))
        return cls(torch.arange(target_size).clamp(max=own_size - 1), shared, shared)


def match_tokens(target: TargetInfo, draft: TargetInfo, cross: bool) -> TokenMap:
    theirs, ours = load_chat_files(target).tokenizer, load_chat_files(draft).tokenizer
    if not (fault := _difference(theirs, ours)):
        return TokenMap.alike(target.vocab_size, draft.vocab_size)
    if not cross:
        raise SpecdecError(
            f"The draft model {draft.name} does not share the vocabulary of {target.name}: {fault}. Choose one from "
            f"the same family, or draft only the tokens that both have, with model:{draft.name},cross."
        )
    texts = _texts(theirs, target.vocab_size)
    own_id = {text: number for number, text in reversed(list(enumerate(_texts(ours, draft.vocab_size)))) if text}
    shared = {own_id[text]: number for number, text in reversed(list(enumerate(texts))) if text in own_id}
    if not shared:
        raise SpecdecError(f"{draft.name} and {target.name} have no token in common. Choose another draft model.")
    # One token for each keeps the two caches in step. Where there is no twin, the first piece of the text stands in.
    pieces = ours(texts, add_special_tokens=False)["input_ids"]
    read_as = [own_id.get(text, own[0] if own else 0) for text, own in zip(texts, pieces, strict=True)]
    return TokenMap(torch.tensor(read_as), torch.tensor(list(shared)), torch.tensor(list(shared.values())))


def _difference(theirs: Any, ours: Any) -> str | None:
    """Tokens that only one side has added at the end are no fault: the other simply never drafts them."""
    count = min(len(theirs), len(ours))
    names = (tokenizer.convert_ids_to_tokens(list(range(count))) for tokenizer in (theirs, ours))
    if unlike := [(n, their, our) for n, (their, our) in enumerate(zip(*names, strict=True)) if their != our]:
        number, their, our = unlike[0]
        return f"{len(unlike):,} tokens differ, as token {number} does, which is {our!r} and not {their!r}"
    for role in ("bos_token_id", "eos_token_id"):
        if (number := getattr(theirs, role)) is not None and number >= count:
            return f"it lacks the special token {theirs.convert_ids_to_tokens(number)!r}"
    return None


def _texts(tokenizer: Any, size: int) -> list[str]:
    """Each token's text in mid-sentence, where a leading space is kept. Empty for padding and partial characters."""
    before = tokenizer.encode("a", add_special_tokens=False)
    start, count = len(tokenizer.decode(before)), min(size, len(tokenizer))
    texts = tokenizer.batch_decode([[*before, number] for number in range(count)], clean_up_tokenization_spaces=False)
    return ["" if "\ufffd" in text else text[start:] for text in texts] + [""] * (size - count)
