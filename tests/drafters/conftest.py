import pytest

from specdec.api import Setup
from specdec.decoder.loop import Decoder
from tests.tiny import open_target


@pytest.fixture(scope="module")
def decoder_for(target_folder):
    """A drafter's name to a decoder. TARGET in it stands for the target's folder."""
    targets = {}

    def build(name, family="llama"):
        folder = target_folder(family)
        target = targets.get(family) or targets.setdefault(family, open_target(folder))
        (source,) = Setup.of(folder, [name.replace("TARGET", str(folder))]).drafters
        return Decoder(target, source.build(target), time_kernels=False)

    return build
