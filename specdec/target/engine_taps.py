"""Look up the architectures for which a serving engine exposes auxiliary hidden states.

`benchmarks.engine_taps` generates the list from the engines' source.
"""

from functools import cache
from importlib.resources import files

import yaml

FILE = "engine_taps.yaml"


@cache
def _load_architectures() -> dict[str, dict[str, list[str]]]:
    """Load the packaged list, as interface -> release -> the architectures that it added."""
    return yaml.safe_load(files(__package__).joinpath(FILE).read_bytes())


def first_release(interface: str, architecture: str | None) -> str | None:
    """Return the first engine release that exposes this architecture's auxiliary hidden states.

    Return None if the newest release does not. `interface` is `vllm`, or one of SGLang's, such as
    `sglang eagle3`.
    """
    for release, architectures in _load_architectures()[interface].items():
        if architecture in architectures:
            return release
    return None
