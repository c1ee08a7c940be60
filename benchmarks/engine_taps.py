"""List the architectures for which vLLM and SGLang hand out taps, by reading their wheels. Nothing in them is run."""

import argparse
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import yaml
from packaging.version import Version

from specdec.target import engine_taps

CLASS = re.compile(r"^class (\w+)(?:\(([^:]*?)\))?:(.*?)(?=^\S|\Z)", re.MULTILINE | re.DOTALL)
REGISTERED = re.compile(r'"(\w+)": \(\s*"[\w.]+",\s*"(\w+)",?\s*\)')
ENTRY = re.compile(r"^EntryClass = (\[.*?\]|\w+)", re.MULTILINE | re.DOTALL)
TARGET = re.compile(r"(?!Eagle|Peagle|DFlash|Transformers)\w+For(CausalLM|ConditionalGeneration)")
HEADER = (
    "# Written by `python -m benchmarks.engine_taps`. Each architecture stands under the first release that taps it.\n"
)


def _sources(wheel: Path) -> Iterator[tuple[str, str]]:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if "/models/" in name and name.endswith(".py"):
                yield name, archive.read(name).decode()


def tapped(wheel: Path) -> dict[str, set[str]]:
    """Each of the engine's interfaces, with the architectures that have it."""
    engine, classes = wheel.name.partition("-")[0].removesuffix("_cpu"), dict[str, str]()
    traits: dict[str, set[str]] = defaultdict(set)
    for path, text in _sources(wheel):
        for name, bases, body in CLASS.findall(text):
            traits[name].update(re.findall(r"\w+", bases), re.findall(r"def (set_\w+_layers_to_capture)", body))
        if path.endswith("model_executor/models/registry.py"):
            classes |= dict(REGISTERED.findall(text))
        classes |= {name: name for entry in ENTRY.findall(text) for name in re.findall(r"\w+", entry)}

    def inherited(name: str) -> set[str]:
        found = {name}
        while new := set().union(*(traits[each] for each in found)) - found:
            found |= new
        return found

    marks = {f"sglang {kind}": f"set_{kind}_layers_to_capture" for kind in ("eagle3", "dflash", "dspark")}
    every = {architecture: inherited(name) for architecture, name in classes.items() if TARGET.fullmatch(architecture)}
    return {
        interface: {architecture for architecture, own in every.items() if mark in own}
        for interface, mark in ({"vllm": "SupportsEagle3"} if engine == "vllm" else marks).items()
    }


def by_first_release(wheels: list[Path]) -> dict[str, dict[str, list[str]]]:
    """An architecture that the newest release lacks is left out."""
    since: dict[str, dict[str, str]] = defaultdict(dict)
    for release, wheel in sorted((Version(wheel.name.split("-")[1]), wheel) for wheel in wheels):
        for interface, names in tapped(wheel).items():
            since[interface] = {name: since[interface].get(name, f"{release.major}.{release.minor}") for name in names}
    return {
        interface: {first: sorted(name for name in own if own[name] == first) for first in set(own.values())}
        for interface, own in since.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, nargs="+", help="of every release that specdec has rules for")
    parser.add_argument("--output", type=Path, default=Path(engine_taps.__file__).with_name(engine_taps.FILE))
    given = parser.parse_args(argv)
    text = yaml.safe_dump(by_first_release(given.wheels), default_flow_style=None, width=100)
    given.output.write_text(HEADER + text, encoding="utf-8")


if __name__ == "__main__":
    main()
