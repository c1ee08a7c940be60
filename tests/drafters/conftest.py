import pytest

from specdec.api import Setup
from specdec.engine.engine import Engine
from tests.tiny import open_target


@pytest.fixture(scope="module")
def engine_for(target_folder):
    """A drafter's name to an engine. TARGET in it stands for the target's folder."""
    targets = {}

    def build(name, family="llama"):
        folder = target_folder(family)
        target = targets.get(family) or targets.setdefault(family, open_target(folder))
        (source,) = Setup.of(folder, [name.replace("TARGET", str(folder))]).drafters
        return Engine(target, source.build(target))

    return build
