"""Decide which files of a folder or a Hub repository make up a model. Every reader of weights asks here.

Fine-tuning tools leave much beside the weights: a merged adapter, an earlier save, optimiser state.
As in vLLM, an index names the model's files, and no adapter is applied unasked.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, OfflineModeIsEnabled
from transformers.utils import cached_file

from specdec.errors import SpecdecError, first_line
from specdec.support.hub import INDEX, WEIGHTS, fetch, files_digest, weights_digest
from specdec.support.tensor_files import opened

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
SHARDS = "*model-*-of-*.safetensors"
LEFTOVERS = ("adapter_*", "*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.gguf", "trainer_state.json")
"""The files of a checkpoint that an engine does not need, unless they are among its `model_files`."""


def read_json(name: str, file: str, revision: str | None = None) -> dict[str, Any] | None:
    """Read one of a model's small files. Returns None if it has no such file."""
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if (path := cached_file(name, file, revision=revision, **lenient)) is None:
        return None
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise SpecdecError(f"{path} is damaged: {first_line(error)}. Restore it from a copy.") from error


def model_files(name: str, revision: str | None = None) -> list[str]:
    """List the safetensors files of the model, without downloading them. It is empty if there are none."""
    shards = sorted(set(_index(name, revision).values()))
    single = _has(name, WEIGHTS, revision)
    # Saving one file over a sharded model deletes the shards and leaves their index.
    if shards and (not single or all(_has(name, shard, revision) for shard in shards)):
        return shards
    return [WEIGHTS] if single else sorted(path.name for path in Path(name).glob(SHARDS))


def weight_map(name: str, revision: str | None = None) -> dict[str, str]:
    """Map each tensor's name to the file that holds it."""
    index, files = _index(name, revision), model_files(name, revision)
    if set(index.values()) == set(files):
        return index
    folder, found = fetch(name, files, "target", revision), dict[str, str]()
    for file in files:
        with opened(folder / file, "Fetch it again") as tensors:
            own = dict.fromkeys(tensors.keys(), file)
        if twice := own.keys() & found.keys():
            raise SpecdecError(
                f"{name} has no {INDEX}, and both {found[min(twice)]} and {file} hold {min(twice)}. "
                "Move the shards of the earlier save away."
            )
        found |= own
    return found


@contextmanager
def without_leftovers(name: str, revision: str | None) -> Iterator[str]:
    """Yield what to give transformers, so that it loads the `model_files` and nothing else.

    It would prefer a stale single file to an index, and apply any adapter that it finds. Where that could happen, it
    gets a folder of links.
    """
    files = model_files(name, revision)
    its_choice = [WEIGHTS] if _has(name, WEIGHTS, revision) else sorted(set(_index(name, revision).values()))
    if not files or (files == its_choice and read_json(name, ADAPTER_CONFIG, revision) is None):
        yield name
        return
    source = fetch(name, [CONFIG, *files], "target", revision).absolute()
    links = {file: f"{number}.safetensors" for number, file in enumerate(files)}
    tensors = {tensor: links[file] for tensor, file in weight_map(name, revision).items()}
    with TemporaryDirectory(prefix="specdec-") as folder:
        for file, link in (links | {CONFIG: CONFIG}).items():
            Path(folder, link).symlink_to(source / file)
        Path(folder, INDEX).write_text(json.dumps({"metadata": {}, "weight_map": tensors}), "utf-8")
        yield folder


def folder_digest(folder: Path) -> str:
    """Identify the weights of a local model."""
    paths = [folder / file for file in model_files(str(folder))]
    return files_digest([path for path in paths if path.is_file()])


def weight_digests(name: str, revision: str | None) -> set[str]:
    """Collect every digest by which these weights may be known. Two models that share one have the same weights."""
    if (folder := Path(name)).is_dir():
        # Stored runs and heads may know a folder by all its safetensors files. With an adapter's among them, they
        # were made with that adapter applied twice, and so for another model.
        return {folder_digest(folder)} | (set() if (folder / ADAPTER_CONFIG).exists() else {weights_digest(folder)})
    try:
        files = model_files(name, revision)
        hashes = [_hub_hash(name, file, revision) for file in files]
    except Exception:  # The commit may be gone or the Hub out of reach, and then the weights are simply unknown.
        return set()
    digests = {hashlib.sha256(repr(hashes).encode()).hexdigest()} if files and all(hashes) else set()
    cached = [Path(path) for file in files if isinstance(path := _cached(name, file, revision), str)]
    return digests | ({files_digest(cached)} if files and len(cached) == len(files) else set())


def _index(name: str, revision: str | None) -> dict[str, str]:
    return (read_json(name, INDEX, revision) or {}).get("weight_map", {})


def _has(name: str, file: str, revision: str | None) -> bool:
    if Path(name).is_dir():
        return Path(name, file).is_file()
    cached = _cached(name, file, revision)
    return isinstance(cached, str) or (cached is None and _hub_hash(name, file, revision) is not None)


def _cached(name: str, file: str, revision: str | None) -> Any:
    """Return the file's path in the Hub cache, None if the cache knows nothing of it, or a mark that it is absent."""
    return try_to_load_from_cache(name, file, revision=revision)


def _hub_hash(name: str, file: str, revision: str | None) -> str | None:
    """Return the Hub's hash of a file, which is also the name of its blob in the cache."""
    if isinstance(path := _cached(name, file, revision), str) and Path(path).is_symlink():
        return Path(path).readlink().name
    try:
        found = get_hf_file_metadata(hf_hub_url(name, file, revision=revision))
    except (EntryNotFoundError, OfflineModeIsEnabled):
        return None
    # A mirror may answer for its newest commit, whichever was asked for.
    return None if len(revision or "") == 40 and found.commit_hash != revision else found.etag
