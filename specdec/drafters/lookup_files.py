"""The files that a lookup starts from: a text corpus, and the outputs that earlier runs saved."""

import json
from pathlib import Path

import torch

from specdec.drafters.lookup import REMEMBERED_TOKENS, Lookup
from specdec.drafters.lookup_cache import CacheWriter
from specdec.drafters.ngram_index import SEPARATOR, NgramIndex
from specdec.errors import SpecdecError
from specdec.limits import MAX_CORPUS_BYTES
from specdec.support.formats import Format
from specdec.support.tensor_files import open_safetensors, write_tensors
from specdec.target.info import TargetInfo
from specdec.target.model import Target

FORMAT = Format("specdec-lookup", 1)
REMEDY = "Delete it to start afresh, or name another file"


def read_corpus(path: Path) -> str:
    """Return the text of a corpus file. Raises if it is missing, too large or not UTF-8 text."""
    if not path.is_file() or path.stat().st_size > MAX_CORPUS_BYTES:
        raise SpecdecError(
            f"The corpus {path} is missing or too large. Give a text file of up to 4 MiB."
        )
    not_text = f"The corpus {path} is not UTF-8 text. Save it as UTF-8."
    try:
        text = path.read_text("utf-8-sig")  # This also turns CRLF into the LF that models write.
    except UnicodeError as error:
        raise SpecdecError(not_text) from error
    if "\0" in text:
        raise SpecdecError(not_text)
    return text


def read_saved(path: Path, info: TargetInfo) -> list[int]:
    """Return the token ids in a lookup's cache file, or none if the file does not exist.

    Raises a `SpecdecError` if they do not belong to the target's vocabulary.
    """
    if not path.exists():
        return []
    with open_safetensors(path, REMEDY) as file:
        fields = FORMAT.parse((file.metadata() or {}).get("specdec", "{}"), path)
        tokens = file.get_tensor("tokens").tolist()
    same_size = fields.get("vocab_size") == info.vocab_size
    if not (same_size and all(SEPARATOR <= token < info.vocab_size for token in tokens)):
        raise SpecdecError(
            f"The lookup cache {path} is of another vocabulary than {info.name}'s. {REMEDY}."
        )
    return tokens


def preload_corpus(lookup: Lookup, target: Target, corpus: str) -> None:
    """Tokenize `corpus` with the target's tokenizer, and add it to the text the lookup searches."""
    if target.tokenizer is None:
        raise SpecdecError("A corpus needs the target's tokenizer. Save it beside the weights.")
    tokens = target.tokenizer.encode(corpus, add_special_tokens=False, verbose=False)
    lookup.preloaded.append(NgramIndex(lookup.orders, [*tokens, SEPARATOR]))


def attach_cache_file(
    lookup: Lookup, path: Path, saved_tokens: list[int], info: TargetInfo
) -> None:
    """Preload a lookup with `saved_tokens`, and have it save its latest outputs to `path`."""
    metadata = {"specdec": json.dumps(FORMAT.stamp({"vocab_size": info.vocab_size}))}

    def write(token_bytes: bytes) -> None:
        tokens = torch.frombuffer(bytearray(token_bytes), dtype=torch.int32)
        write_tensors(path, {"tokens": tokens}, metadata)

    lookup.preloaded.insert(0, NgramIndex(lookup.orders, [*saved_tokens, SEPARATOR]))
    capacity = 2 * REMEMBERED_TOKENS
    lookup.cache = CacheWriter(f"The lookup cache {path}", saved_tokens, capacity, write)
