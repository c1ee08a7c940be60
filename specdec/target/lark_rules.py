"""Write grammars in llguidance's Lark syntax, from literal text, free text and JSON schemas."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from specdec.errors import SpecdecError
from specdec.limits import MAX_SCHEMA_LENGTH

ANY_TEXT = "/(?s:.*)/"
REGEX_SPECIALS = re.compile(r"\\.|[/\n\r]", re.DOTALL)
ESCAPED_IN_REGEX = {"/": r"\/", "\n": r"\n", "\r": r"\r"}


class LarkRules:
    """The rules of one grammar. Its methods return expressions, which may be joined by spaces.

    `special_ids` maps the text of each token that llguidance takes for special to its id. Text in
    a grammar never matches such a token, so it is named by its id.
    """

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._lines: list[str] = []
        self._length = 0

    def add(self, expression: str, attributes: str = "") -> str:
        """Add a rule for `expression`, and return its name."""
        name = f"rule_{len(self._lines)}"
        self._add_line(f"{name}{attributes}: {expression}")
        return name

    def literal(self, text: str) -> str:
        """Return the expression for exactly `text`."""
        return " ".join(
            f"<[{self._special_ids[part]}]>" if index % 2 else _quote(part)
            for index, part in enumerate(self._split(text))
            if part
        )

    def json(self, schema: Mapping[str, Any]) -> str:
        """Return the expression for a JSON value that follows `schema`."""
        return self.add(f"%json {json.dumps(schema)}")

    def text_until(self, end: str, patterns: Sequence[str] = ()) -> str:
        """Return the expression for any text up to and with `end`.

        The text before `end` must match all the regular expressions in `patterns`.
        """
        text = " & ".join(map(_regex, patterns)) or ANY_TEXT
        lead, *rest = self._split(end)
        if not rest:
            return self.add(self._add_terminal(f"({text}) {_quote(end)}"), "[lazy]")
        # A parser reads text, and would also stop at a marker that is spelt with ordinary tokens.
        free_text = f"({text}) & ~({ANY_TEXT} {_quote(end.strip())} {ANY_TEXT})"
        terminal = self._add_terminal(f"({free_text}) {_quote(lead) if lead else ''}")
        return f"{terminal} {self.literal(''.join(rest))}"

    def grammar(self, start: str, any_tokenization: bool = False) -> str:
        """Return the grammar for the expression `start`.

        With `any_tokenization`, fixed text need not be split as the tokenizer would split it.
        """
        options = json.dumps({"no_forcing": any_tokenization})
        return "\n".join([f"%llguidance {options}", f"start: {start}", *self._lines])

    def _add_terminal(self, expression: str) -> str:
        """Add a terminal, which the lexer matches in one piece, and return its name."""
        name = f"TEXT_{len(self._lines)}"
        self._add_line(f"{name}: {expression}")
        return name

    def _add_line(self, line: str) -> None:
        """Add a definition. Raises a `SpecdecError` once the grammar is too long."""
        self._length += len(line)
        if self._length > 2 * MAX_SCHEMA_LENGTH:
            raise SpecdecError("The schemas are too large to enforce. Send fewer or smaller ones.")
        self._lines.append(line)

    def _split(self, text: str) -> list[str]:
        """Split `text` into ordinary text at the even indices, and special tokens at the odd."""
        present = [token for token in self._special_ids if token in text]
        pattern = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
        return re.split(f"({pattern})", text) if present else [text]


def _quote(text: str) -> str:
    """Return `text` as a Lark string."""
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    """Return a regular expression in Lark's slashes, which nothing in it can close."""
    escaped = REGEX_SPECIALS.sub(lambda match: ESCAPED_IN_REGEX.get(match[0], match[0]), pattern)
    return f"/{escaped}/"
