"""Explain why transformers could not load a target's files."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError

from specdec.errors import SpecdecError, first_line
from specdec.support.hub_errors import raise_if_hub_outage


@contextmanager
def explaining_load_errors(name: str) -> Iterator[None]:
    """Re-raise transformers' errors in loading model `name` as `SpecdecError`s with a remedy."""
    try:
        yield
    except ImportError as error:
        message = f"The target {name} needs a package that is not installed. {error}"
        raise SpecdecError(message.strip()) from error
    except SpecdecError:
        raise
    except Exception as error:
        raise_if_hub_outage(error, name)
        if not isinstance(error, OSError | ValueError):
            raise
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise SpecdecError(
                f"The target {name} is gated. Ask for access at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        if "trust_remote_code" in str(error):
            raise SpecdecError(
                f"The target {name} needs code from its repository, which specdec does not run. "
                "Use a checkpoint whose class is part of transformers."
            ) from error
        raise SpecdecError(
            f"The target {name} could not be loaded: {first_line(error)}. Give the Hub id or "
            "folder of a model with safetensors weights and a tokenizer; for a private or gated "
            "one, run `hf auth login` first."
        ) from error
