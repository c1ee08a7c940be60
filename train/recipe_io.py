"""Read a recipe from YAML and command-line overrides, and say what is wrong with it."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from specdec.errors import SpecdecError
from specdec.prompts.reading import ANY_COLUMN
from specdec.support.yaml_text import MOST_CHARACTERS, parse_yaml
from specdec.target.gguf_target import names_gguf
from specdec.train.recipe import Recipe, Section

FREE_FORM = (
    "data.chat_options",
    "head.options",
    *(f"{s}.{k}" for s in ("data", "eval") for k in ("response_format", "tools")),
)
"""No schema says what their values are, so YAML's own reading of numbers and truth values holds there."""
FOR_ENGINES = ("head.kind", "head.fc_norm", "head.norm_output", "head.draft_vocab")
OF_KINDS = ("head.layers", "train.depth", "train.depth_decay", "train.keep_ratio", "train.max_anchors")
YIELDING = (*FOR_ENGINES, *OF_KINDS, "head.dtype")
"""Unless the user sets them, these give way to a continued head, or to `head.engines`."""


def recipe_keys() -> dict[str, FieldInfo]:
    keys: dict[str, FieldInfo] = {}
    for name, field in Recipe.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys |= {f"{name}.{key}": inner for key, inner in field.annotation.model_fields.items()}
        else:
            keys[name] = field
    return keys


def packaged_recipes() -> dict[str, Path]:
    folder = Path(str(files("specdec.recipes")))
    paths = [path for path in sorted(folder.rglob("*.yaml")) if path.parent.name != "launch"]
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def no_recipe(source: str | Path) -> str:
    return f"There is no recipe {source}. Give a YAML file, or one of: {', '.join(packaged_recipes())}."


def names_a_recipe(source: str) -> bool:
    """Whether it is meant as one, even if misspelt. Anything else is a target."""
    path, packaged = Path(source).expanduser(), packaged_recipes()
    if source in packaged or (path.is_file() and not names_gguf(path)) or path.suffix.lower() in (".yaml", ".yml"):
        return True
    return not path.is_dir() and source.partition("/")[0] in {name.partition("/")[0] for name in packaged}


def load_recipe(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """`source` is a YAML file or a packaged recipe's name. `overrides` maps dotted keys to values."""
    path, packaged = Path(source).expanduser(), packaged_recipes()
    if not path.is_file():
        if str(source) not in packaged:
            raise SpecdecError(no_recipe(source))
        path = packaged[str(source)]
    with path.open("rb") as file:
        document = _parse_yaml(file.read(MOST_CHARACTERS + 1), f"The recipe {path}")
    if not isinstance(document, dict):
        raise SpecdecError(f"The recipe {path} holds no keys. It needs at least `output` and `target.model`.")
    return build_recipe(document, overrides, packaged=path in packaged.values())


def build_recipe(document: Mapping[str, Any], overrides: Mapping[str, Any] | None, packaged: bool = False) -> Recipe:
    """The keys of a `packaged` recipe do not count as set by the user."""
    values: dict[str, Any] = {}
    # A section heading with nothing under it reads as null.
    for key, value in [*(item for item in document.items() if item[1] is not None), *(overrides or {}).items()]:
        _assign(values, str(key), value)
    values.setdefault("target", {})
    changed = set(overrides or ()) if packaged else set()
    if (
        changed & {"data.prompts", "eval.prompts"}
        and "data.column" not in changed
        and "column" in values.get("data", ())
    ):
        # The recipe's column is that of its own data set, and other prompts may have theirs elsewhere.
        values["data"]["column"] = [values["data"]["column"], ANY_COLUMN]
    try:
        recipe = Recipe.model_validate(values)
    except ValidationError as error:
        raise SpecdecError(" ".join(_explain(fault) for fault in error.errors())) from error
    stated: dict[str, Any] = {} if packaged else values
    for key, value in (overrides or {}).items():
        _assign(stated, key, value)
    for section, _, key in (name.partition(".") for name in YIELDING):
        if key not in stated.get(section, ()):
            getattr(recipe, section).model_fields_set.discard(key)
    return recipe


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Read `--section.key VALUE` and `--section.key=VALUE`."""
    overrides, rest = {}, list(arguments)
    while rest:
        flag, joined, text = rest.pop(0).partition("=")
        if not flag.startswith("--") or not (joined or (rest and not rest[0].startswith("--"))):
            raise SpecdecError(f"Cannot read the argument {flag}. Write an override as --section.key VALUE.")
        key, text = flag[2:], text if joined else rest.pop(0)
        # Paths and names stay as typed; the schema converts numbers and booleans.
        structured = (
            text.startswith(("[", "{")) or text == "null" or key.startswith(tuple(f"{name}." for name in FREE_FORM))
        )
        overrides[key] = _parse_yaml(text, f"The value of {flag}", key) if structured else text
    return overrides


def dump_recipe(recipe: Recipe) -> str:
    """Write out every key as YAML."""
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _parse_yaml(text: str | bytes, what: str, *above: str) -> Any:
    return parse_yaml(text, what, typed=lambda keys: ".".join([*above, *keys]).startswith(FREE_FORM))


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    section, dot, rest = key.partition(".")
    if not isinstance(values.get(section), dict) and (dot or isinstance(value, dict)):
        values[section] = {}
    if dot:
        _assign(values[section], rest, value)
    elif isinstance(value, dict) and key in Recipe.model_fields:
        values[key] |= value
    else:
        values[key] = value


def _explain(fault: Any) -> str:
    key = ".".join(str(part) for part in fault["loc"][:2])
    if isinstance(cause := fault.get("ctx", {}).get("error"), SpecdecError):
        return str(cause)
    if fault["type"] == "missing":
        return f"The recipe lacks `{key}`. Add it, or pass --{key}."
    if fault["type"] != "extra_forbidden":
        given = "that" if key in ("data", "data.server") else repr(fault["input"])[:200]  # It may hold a password.
        return f"The recipe's `{key}` cannot be {given}. {fault['msg']}."
    known = [*recipe_keys(), *Recipe.model_fields]
    section, _, name = key.rpartition(".")
    siblings = [other for other in dict.fromkeys(known) if other.rpartition(".")[0] == section]
    guesses = get_close_matches(key.lower(), siblings, 1, 0.85) or [o for o in known if o.endswith(f".{name}")]
    guesses = guesses or get_close_matches(key.lower(), siblings, 1, 0.75)
    hint = f"Did you mean `{'` or `'.join(guesses)}`? " if guesses else ""
    return f"Unknown recipe key `{key}`. {hint}The keys here are: {', '.join(siblings)}."
