"""Export and push heads, converting for llama.cpp those that need it."""

from functools import partial
from pathlib import Path
from typing import Any

from specdec.publish import export, push
from specdec.publish.gguf_heads import HeadConverter
from specdec.train.convert.run import convert_for_llama_cpp, require_minutes


def export_head(
    head: str | Path,
    out: str | Path,
    format: str = "vllm",
    *,
    convert_minutes: float | None = None,
    **options: Any,
) -> str:
    """Write `head` to `out` for a serving engine, and return the shell command that serves it.

    A conversion takes about `convert_minutes`. `options` are those of `publish.export.export_head`.
    """
    return export.export_head(head, out, format, convert=_converter(convert_minutes), **options)


def push_head(
    head: str | Path,
    repo: str | None = None,
    *,
    convert_minutes: float | None = None,
    **options: Any,
) -> str:
    """Upload `head` with its model card to the Hub, and return its URL.

    A conversion takes about `convert_minutes`. `options` are those of `publish.push.push_head`.
    """
    return push.push_head(head, repo, convert=_converter(convert_minutes), **options)


def preview(
    head: str | Path,
    repo: str | None = None,
    *,
    convert_minutes: float | None = None,
    **options: Any,
) -> push.Preview:
    """Return where `push_head` would upload `head`, and which files, without sending anything."""
    return push.preview(head, repo, convert=_converter(convert_minutes), **options)


def _converter(minutes: float | None) -> HeadConverter:
    """Return the function that converts a head in about `minutes`, after checking that number."""
    # `push` goes on after a failed conversion, but should stop at a mistaken flag.
    require_minutes(minutes)
    return partial(convert_for_llama_cpp, minutes=minutes)
