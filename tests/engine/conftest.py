import pytest

from tests.tiny import save_target


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A target of five tokens, whose short answers can all be listed."""
    return save_target("llama", tmp_path_factory.mktemp("five"), vocab_size=5, num_hidden_layers=3)
