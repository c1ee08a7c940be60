"""Which serving engines can run a drafter at a setting."""

from specdec.drafters.load import DrafterSource
from specdec.drafters.parse import kind_of
from specdec.engine.requests import Settings
from specdec.publish.engines import ENGINES, engine_support
from specdec.target.info import TargetInfo

TRAINING_FREE = {
    "ngram": ("vllm", "sglang", "trtllm", "gguf"),
    "model": ("vllm", "sglang", "trtllm", "gguf"),
    "suffix": ("vllm",),
}
"""The engines that have a drafter of this kind."""
TREES = ("sglang", "trtllm")


def engines_for(drafter: DrafterSource, settings: Settings, info: TargetInfo) -> dict[str, str | None]:
    """Each engine's title, with None if it can, and otherwise why not."""
    head = drafter.heads[0].config if drafter.heads else None
    support, kind = engine_support(head, info) if head else {}, kind_of(drafter.name)

    def fault(name: str) -> str | None:
        if len(drafter.parts) > 1:
            return "It does not mix drafters round by round."
        if head is None and name not in TRAINING_FREE.get(kind, ()):
            return f"It has no {kind} drafter."
        if settings.draft_tokens is None:
            return "It does not choose each round's length as `auto` does."
        if settings.tree_nodes and not (name in TREES and head and head.specdec.kind == "eagle3"):
            return "It does not draft trees with this drafter."
        return support.get(ENGINES[name].title)

    return {engine.title: fault(name) for name, engine in ENGINES.items()}
