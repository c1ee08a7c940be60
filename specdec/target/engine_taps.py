"""The architectures for which an engine hands out taps. `benchmarks.engine_taps` writes the list from its source."""

from functools import cache
from importlib.resources import files

import yaml

FILE = "engine_taps.yaml"


@cache
def _listed() -> dict[str, dict[str, list[str]]]:
    return yaml.safe_load(files(__package__).joinpath(FILE).read_bytes())


def first_release(interface: str, architecture: str | None) -> str | None:
    """The release from which on the engine has these taps, or None if its newest has none.

    An `interface` is `vllm`, or one of SGLang's, such as `sglang eagle3`.
    """
    return next((release for release, names in _listed()[interface].items() if architecture in names), None)
