"""What a lookup knows before its first request: a corpus of text, and the answers that earlier processes saved."""

import json
from pathlib import Path

import torch

from specdec.drafters.lookup import REMEMBERED_TOKENS, Lookup
from specdec.drafters.lookup_cache import CacheWriter
from specdec.drafters.ngram_index import BREAK, NgramIndex
from specdec.errors import SpecdecError
from specdec.limits import LARGEST_CORPUS
from specdec.support.formats import Format
from specdec.support.tensor_files import opened, write_tensors
from specdec.target.info import TargetInfo
from specdec.target.model import Target

FORMAT = Format("specdec-lookup", 1)
REMEDY = "Delete it to start afresh, or name another file"


def read_corpus(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > LARGEST_CORPUS:
        raise SpecdecError(f"The corpus {path} is missing or too large. Give a text file of up to 4 MiB.")
    try:
        text = path.read_text("utf-8-sig")  # This also turns CRLF into the LF that models write.
    except UnicodeError as error:
        raise SpecdecError(f"The corpus {path} is not UTF-8 text. Save it as that.") from error
    if "\0" in text:
        raise SpecdecError(f"The corpus {path} is not UTF-8 text. Save it as that.")
    return text


def read_saved(path: Path, info: TargetInfo) -> list[int]:
    if not path.exists():
        return []
    with opened(path, REMEDY) as file:
        fields = FORMAT.parse((file.metadata() or {}).get("specdec", "{}"), path)
        tokens = file.get_tensor("tokens").tolist()
    if fields.get("vocab_size") != info.vocab_size or not all(BREAK <= token < info.vocab_size for token in tokens):
        raise SpecdecError(f"The lookup cache {path} is of another vocabulary than {info.name}'s. {REMEDY}.")
    return tokens


def preload_corpus(lookup: Lookup, target: Target, corpus: str) -> None:
    if target.tokenizer is None:
        raise SpecdecError("A corpus needs the target's tokenizer. Save it beside the weights.")
    tokens = target.tokenizer.encode(corpus, add_special_tokens=False, verbose=False)
    lookup.preloaded.append(NgramIndex(lookup.orders, [*tokens, BREAK]))


def attach_cache_file(lookup: Lookup, path: Path, saved: list[int], info: TargetInfo) -> None:
    """Start a lookup from the `saved` tokens, and have it keep its latest answers in the file."""
    stamp = {"specdec": json.dumps(FORMAT.stamp({"vocab_size": info.vocab_size}))}

    def write(tokens: bytes) -> None:
        write_tensors(path, {"tokens": torch.frombuffer(bytearray(tokens), dtype=torch.int32)}, stamp)

    lookup.preloaded.insert(0, NgramIndex(lookup.orders, [*saved, BREAK]))
    lookup.cache = CacheWriter(f"The lookup cache {path}", saved, 2 * REMEMBERED_TOKENS, write)
