"""Find where the thought ends in a completion's tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from specdec.prompts.chat import Chat
from specdec.support.detokenizer import decode_verbatim


class Thought(NamedTuple):
    """The thought that a completion begins with."""

    length: int
    """Its tokens, with the markers. An unfinished one has all the completion's."""
    is_finished: bool


def find_thought(chat: Chat, prompt_ids: Sequence[int], token_ids: Sequence[int]) -> Thought | None:
    """Return the thought in the completion `token_ids`, or None if it has none."""
    thinking = chat.output_format.thinking
    if thinking is None:
        return None
    decode = partial(decode_verbatim, chat.tokenizer)
    state = thinking.state_after(decode(prompt_ids))
    text = decode(token_ids)
    opens_thought = state == "possible" and text.lstrip().startswith(thinking.start)
    if state != "open" and not opens_thought:
        return None
    if thinking.end not in text:
        return Thought(len(token_ids), is_finished=False)
    # A marker may span several tokens.
    length = bisect_left(
        range(len(token_ids)), True, key=lambda end: thinking.end in decode(token_ids[:end])
    )
    return Thought(length, is_finished=True)
