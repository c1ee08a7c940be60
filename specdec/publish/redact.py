"""What may leave this machine, out of a head's config, recipe and report.

Numbers and short setting words go out. Any other text stays behind unless it is known to be public, so that a key
added later cannot leak a path, a prompt or a token.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specdec.heads.config import HeadProvenance
from specdec.publish.engines import ENGINES
from specdec.publish.source import is_local
from specdec.support.plugins import PLUGIN

SETTING = re.compile(r"[a-z][a-z0-9_]{0,19}")
OPTION = re.compile(r"[a-z_]{1,20}( [0-9.e+-]{1,12})?")
ENGINE = re.compile(rf"({'|'.join(ENGINES)})(==[0-9.]{{3,9}})?")
KEY = re.compile(r"[\w +-]{1,40}")
PACKAGED_PROMPTS = re.compile(r"self|builtin(:[\w+-]+)?")
HUB_PROMPTS = re.compile(r"\w[\w.-]*/\w[\w-]*(\.\d[\w-]*)*(:[\w.-]+)?@\w+")
"""Only with its split: a bare OWNER/NAME could as well be a relative folder."""
OWN_PROMPTS, OWN_TARGET, OWN_ADAPTER, OWN_HEAD = "YOUR_PROMPTS", "YOUR_TARGET", "YOUR_ADAPTER", "YOUR_HEAD"
OWN_LOSS, OWN_RUN = "YOUR_MODULE:YOUR_LOSS", "YOUR_RUN"
ENVIRONMENT = ("hardware", "threads", "versions", "dtype", "decode_mode")
PRIVATE_KEYS = re.compile(r"output|hub|wandb.*|server.*|.*_(key|dir|folder|path|file|name|ids)|name")


def public_origin(origin: HeadProvenance, base_model: str | None) -> HeadProvenance:
    """Digests stay, so that loading the head still notices a target other than its own."""
    update: dict[str, Any] = {"chat_options": _settings(origin.chat_options)}
    if base_model != origin.target:
        update |= {"target": base_model, "revision": None if base_model else origin.revision}
    if origin.adapter and is_local(origin.adapter):
        update["adapter"] = None
    return origin.model_copy(update=update)


def public_source(name: str) -> str:
    public = PACKAGED_PROMPTS.fullmatch(name) or (HUB_PROMPTS.fullmatch(name) and not Path(name).exists())
    return name if public else OWN_PROMPTS


def public_recipe(recipe: Mapping[str, Any], origin: HeadProvenance) -> dict[str, Any]:
    """Still a recipe that runs, once its placeholders are filled in. `origin` is the public one."""
    kept: dict[str, Any] = {"output": "run", "target": {}} | _settings(recipe)
    kept["target"] |= {
        "model": origin.target or OWN_TARGET,
        "revision": origin.revision if origin.target else None,
        "adapter": origin.adapter or (OWN_ADAPTER if origin.adapter_digest else None),
    }
    for section in ("data", "eval"):
        if sources := recipe.get(section, {}).get("prompts"):
            names = [sources] if isinstance(sources, str) else sources
            kept[section]["prompts"] = [public_source(name) for name in names]
        for key in ("stop", "response_format", "tools"):  # These are the user's text, however short.
            kept.get(section, {}).pop(key, None)
    # Left out, these would fall back to their defaults, and the recipe would train something else.
    if PLUGIN.fullmatch(origin.kind):
        kept.setdefault("head", {})["kind"] = origin.kind
    if PLUGIN.fullmatch(recipe.get("train", {}).get("loss", "")):
        kept["train"]["loss"] = OWN_LOSS
    if runs := recipe.get("data", {}).get("samples"):
        kept["data"]["samples"] = [OWN_RUN] * len(runs) if isinstance(runs, list) else OWN_RUN
    if (engines := recipe.get("head", {}).get("engines")) and all(ENGINE.fullmatch(str(name)) for name in engines):
        kept["head"]["engines"] = engines
    if recipe.get("head", {}).get("init") not in (None, "random"):
        kept["head"]["init"] = OWN_HEAD
    return kept


def public_report(
    report: Mapping[str, Any], results: Sequence[Any], origin: HeadProvenance, repo: str
) -> dict[str, Any]:
    """`results` are those of the report that measured this head."""
    kept = {
        "target": origin.target or OWN_TARGET,
        "environment": {key: value for key, value in report["environment"].items() if key in ENVIRONMENT},
        "results": [_public_result(result, repo) for result in results],
    }
    return kept | ({"training": _settings(report["training"])} if report.get("training") else {})


def _public_result(result: Mapping[str, Any], repo: str) -> dict[str, Any]:
    source = public_source(result["prompts"])
    # The keys of a breakdown, such as category names, are the user's text.
    flat: dict[str, Any] = {
        key: {} if isinstance(value, dict) and source == OWN_PROMPTS else value for key, value in result.items()
    }
    # The card lists the engines in full, and a prompt's key would confirm a guess at its text.
    flat = {key: value for key, value in flat.items() if key not in ("engines", "releases", "commands", "by_prompt")}
    options = [name for name in result.get("options", ()) if OPTION.fullmatch(str(name))]
    return _settings(flat) | {"drafter": repo, "prompts": source, "options": options}


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _settings(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if KEY.fullmatch(str(key)) and not PRIVATE_KEYS.fullmatch(str(key))
        if isinstance(value, dict) or _is_setting(value)
    }


def _is_setting(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_setting, value))
    return SETTING.fullmatch(value) is not None if isinstance(value, str) else isinstance(value, int | float | None)
