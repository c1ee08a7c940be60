"""List the heads for a model that are on the Hub or in its cache, without downloading them."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from huggingface_hub import list_models, model_info

from specdec.heads.base import CONFIG
from specdec.support.hub_lookups import (
    CARD,
    HubLookups,
    cached_file,
    cached_repos,
    card_values,
    read_card,
)
from specdec.train.start.lineage import KNOWN_PUBLISHERS

SUBFOLDERS = ("eagle3", "dspark", "dflash2", "dflash", "peagle", "eagle1", "eagle")
"""The subfolders in which a model may hold a head. As in vLLM, they are named after the method."""
KIND = r"(p-?eagle|eagle-?[13]?|dflash2?|dspark)"
HEAD_TAG = "speculative-decoding"
SEARCH_WORDS = ("eagle", "dflash", "dspark")
"""A popular model has thousands of fine-tunes, so the `base_model` filter is narrowed by these."""
MAX_RESULTS = 50


class PublishedHead(NamedTuple):
    """A head that the Hub, or its cache, lists for a model."""

    name: str
    """Its value for `head.init`: `OWNER/NAME`, or `OWNER/NAME:SUBFOLDER`."""
    is_public: bool
    """Whether the Hub said that anyone can read it."""


def list_published_heads(models: Sequence[str], lookups: HubLookups) -> list[list[PublishedHead]]:
    """List the heads for each of the Hub ids `models`: its subfolders, then other repositories."""
    searches = [_searches(model) for model in models]
    requests: list[Any] = []
    for model, queries in zip(models, searches, strict=True):
        requests += [partial(model_info, model), *(partial(_search, query) for query in queries)]
    replies = iter(lookups.gather(requests))
    heads = []
    for model, queries in zip(models, searches, strict=True):
        subfolders = _subfolder_heads(model, next(replies))
        results = [result for _ in queries for result in next(replies) or ()]
        heads.append(subfolders + _repository_heads(model, results))
    return heads


def _searches(model: str) -> list[dict[str, Any]]:
    """Return the arguments of `list_models` that find a model's heads, by name or by card."""
    owner, _, name = model.rpartition("/")
    authors = dict.fromkeys(filter(None, [owner, *KNOWN_PUBLISHERS]))
    base_filter = f"base_model:{model}"
    return [
        *({"author": author, "search": name} for author in authors),
        {"filter": [base_filter, HEAD_TAG]},
        *({"filter": [base_filter], "search": word} for word in SEARCH_WORDS),
    ]


def _search(query: dict[str, Any]) -> list[Any]:
    """Return the most downloaded repositories that match the arguments of `list_models`."""
    return list(list_models(**query, sort="downloads", limit=MAX_RESULTS))


def _subfolder_heads(model: str, repo_info: Any) -> list[PublishedHead]:
    """Return the heads in a model's own repository, from the Hub's `repo_info` or the cache."""
    listed = {sibling.rfilename for sibling in getattr(repo_info, "siblings", None) or ()}
    return [
        PublishedHead(f"{model}:{subfolder}", getattr(repo_info, "private", None) is False)
        for subfolder in SUBFOLDERS
        if f"{subfolder}/{CONFIG}" in listed or cached_file(model, f"{subfolder}/{CONFIG}")
    ]


def _repository_heads(model: str, results: Sequence[Any]) -> list[PublishedHead]:
    """Return the model's heads among search `results`, most downloaded first, and in the cache."""
    heads: dict[str, PublishedHead] = {}
    for result in sorted(results, key=lambda result: -(result.downloads or 0)):
        if _is_head_for(model, result.id, result.tags or ()):
            heads.setdefault(result.id, PublishedHead(result.id, result.private is False))
    for repo in cached_repos():
        card = read_card(cached_file(repo, CARD))
        base_tags = [f"base_model:{base}" for base in card_values(card, "base_model")]
        is_head = _is_head_for(model, repo, [*card_values(card, "tags"), *base_tags])
        if is_head and cached_file(repo, CONFIG):
            heads.setdefault(repo, PublishedHead(repo, False))
    return list(heads.values())


def _is_head_for(model: str, repo: str, tags: Sequence[str]) -> bool:
    """Return whether a repository's name or Hub tags say that it is a head for `model`.

    The names are `MODEL-speculator.KIND`, `MODEL-KIND`, `MODEL_KIND` and `KIND-MODEL`.
    """
    name = repo.rpartition("/")[2].lower()
    if repo == model or "gguf" in name:
        return False
    model_name = re.escape(model.rpartition("/")[2].lower())
    usual_names = rf"{model_name}[-_.](speculator[-_.]\w+|{KIND})([-_.].*)?|{KIND}[-_]{model_name}"
    if re.fullmatch(usual_names, name):
        return True
    return f"base_model:{model}" in tags and bool(HEAD_TAG in tags or re.search(KIND, name))
