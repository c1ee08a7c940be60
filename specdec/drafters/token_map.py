"""The mapping between a draft model's vocabulary and its target's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.target.info import TargetInfo
from specdec.target.serving_files import load_chat_files


class TokenMap(NamedTuple):
    """Translates token ids between a target and a draft model."""

    target_to_draft: Tensor
    """For each of the target's tokens, the input id that the draft model gets in its place."""
    draft_ids: Tensor
    """The tokens that the draft model may propose, in its own vocabulary."""
    target_ids: Tensor
    """The same tokens, in the target's vocabulary."""

    @classmethod
    def alike(cls, target_size: int, draft_size: int) -> "TokenMap":
        """Return the identity map for one vocabulary, which may be padded to different sizes."""
        shared = torch.arange(min(target_size, draft_size))
        return cls(torch.arange(target_size).clamp(max=draft_size - 1), shared, shared)


def match_tokens(target: TargetInfo, draft: TargetInfo, cross: bool) -> TokenMap:
    """Build the token map between a target and a draft model from their tokenizers.

    Different vocabularies raise a `SpecdecError`, unless `cross` allows matching tokens by text.
    """
    target_tokenizer = load_chat_files(target).tokenizer
    draft_tokenizer = load_chat_files(draft).tokenizer
    mismatch = _describe_mismatch(target_tokenizer, draft_tokenizer)
    if not mismatch:
        return TokenMap.alike(target.vocab_size, draft.vocab_size)
    if not cross:
        raise SpecdecError(
            f"The draft model {draft.name} does not share the vocabulary of {target.name}: "
            f"{mismatch}. Choose one from the same family, or draft only the tokens that both "
            f"have, with model:{draft.name},cross."
        )
    target_texts = _token_texts(target_tokenizer, target.vocab_size)
    draft_texts = _token_texts(draft_tokenizer, draft.vocab_size)
    # Both loops run backwards, so that the lowest id wins among tokens with the same text.
    draft_id_by_text = {
        text: draft_id for draft_id, text in reversed(list(enumerate(draft_texts))) if text
    }
    draft_to_target = {
        draft_id_by_text[text]: target_id
        for target_id, text in reversed(list(enumerate(target_texts)))
        if text in draft_id_by_text
    }
    if not draft_to_target:
        raise SpecdecError(
            f"{draft.name} and {target.name} have no token in common. Choose another draft model."
        )
    # One draft token per target token keeps the two KV caches aligned. A token with no exact
    # match is replaced by the first token of its text.
    encodings = draft_tokenizer(target_texts, add_special_tokens=False)["input_ids"]
    target_to_draft = [
        draft_id_by_text.get(text, encoding[0] if encoding else 0)
        for text, encoding in zip(target_texts, encodings, strict=True)
    ]
    return TokenMap(
        torch.tensor(target_to_draft),
        torch.tensor(list(draft_to_target)),
        torch.tensor(list(draft_to_target.values())),
    )


def _describe_mismatch(target_tokenizer: Any, draft_tokenizer: Any) -> str | None:
    """Return a phrase that says how two vocabularies differ, or None if they are compatible.

    Tokens that only one side has appended are allowed, since they are simply never drafted, unless
    they are the target's BOS or EOS token.
    """
    shared_size = min(len(target_tokenizer), len(draft_tokenizer))
    shared_ids = list(range(shared_size))
    target_tokens = target_tokenizer.convert_ids_to_tokens(shared_ids)
    draft_tokens = draft_tokenizer.convert_ids_to_tokens(shared_ids)
    differing = [index for index in shared_ids if target_tokens[index] != draft_tokens[index]]
    if differing:
        example = differing[0]
        return (
            f"{len(differing):,} tokens differ, as token {example} does, which is "
            f"{draft_tokens[example]!r} and not {target_tokens[example]!r}"
        )
    for token_id in (target_tokenizer.bos_token_id, target_tokenizer.eos_token_id):
        if token_id is not None and token_id >= shared_size:
            token = target_tokenizer.convert_ids_to_tokens(token_id)
            return f"it lacks the special token {token!r}"
    return None


def _token_texts(tokenizer: Any, vocab_size: int) -> list[str]:
    """Return the text of each token id in mid-sentence, where a leading space is kept.

    The text is empty for padding ids and for tokens that are part of a character.
    """
    prefix_ids = tokenizer.encode("a", add_special_tokens=False)
    prefix_length = len(tokenizer.decode(prefix_ids))
    num_tokens = min(vocab_size, len(tokenizer))
    sequences = [[*prefix_ids, token_id] for token_id in range(num_tokens)]
    decoded = tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)
    texts = ["" if "\ufffd" in text else text[prefix_length:] for text in decoded]
    return texts + [""] * (vocab_size - num_tokens)
