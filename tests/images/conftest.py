from functools import partial

import pytest

from tests.images.tiny import save_seeing


@pytest.fixture(scope="session")
def seeing(made_once):
    return lambda family: made_once(f"seeing-{family}", partial(save_seeing, family))
