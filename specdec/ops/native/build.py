"""Compile the C++ kernels for this CPU on first use, cache the library, and load it."""

import ctypes
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import FileLock

from specdec.errors import SpecdecError, first_line
from specdec.support.formats import atomic_write
from specdec.support.user_cache import VARIABLE as CACHE_VARIABLE
from specdec.support.user_cache import cache_path

log = logging.getLogger(__name__)

VARIABLE = "SPECDEC_CPU_KERNELS"
OFF = "off"
SOURCES = Path(__file__).parent
AVX2 = {"avx2": "-mavx2", "fma3": "-mfma", "f16c": "-mf16c"}
AVX512 = AVX2 | {f"avx512_{part}": f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")}
BFLOAT16 = AVX512 | {"avx512_bf16": "-mavx512bf16"}
AMX = BFLOAT16 | {"amx_tile": "-mamx-tile", "amx_bf16": "-mamx-bf16"}
INSTRUCTION_SETS = {
    "amx": AMX,
    "avx512-bf16": BFLOAT16,
    "avx512": AVX512,
    "avx2": AVX2,
    "portable": {},
}
"""Each instruction set, best first: its CPU features by torch's names, with compiler flags."""
FLAGS = (
    "-std=c++17 -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -fno-trapping-math "
    "-w -shared -fPIC"
)
# Apple's compiler has no OpenMP runtime, so there the symbols resolve to the one that torch loaded.
OPENMP = (
    "-Xpreprocessor -fopenmp -undefined dynamic_lookup" if sys.platform == "darwin" else "-fopenmp"
)


class Unavailable(Exception):
    """The CPU kernels cannot be built or loaded. The message gives the cause and the remedy."""


def instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU supports, best first."""
    features = torch.cpu.get_capabilities()
    return [name for name, needs in INSTRUCTION_SETS.items() if all(map(features.get, needs))]


def load_kernels() -> ctypes.CDLL | None:
    """Load the kernels that SPECDEC_CPU_KERNELS names, or else the best that work.

    Returns None if they are turned off, or, with a warning, if none works.
    """
    return _first_working(os.environ.get(VARIABLE) or "auto")


@cache
def _first_working(requested: str) -> ctypes.CDLL | None:
    """Load the requested instruction set's kernels, or for `auto` the best that load, or None."""
    if requested == OFF:
        return None
    names = instruction_sets()
    if requested not in ("auto", *names):
        raise SpecdecError(
            f"{VARIABLE} is '{requested}'. "
            f"On this CPU, use one of: auto, {', '.join(names)}, {OFF}."
        )
    errors: list[Unavailable] = []
    for name in names if requested == "auto" else [requested]:
        try:
            kernels = _load(name)
        except Unavailable as error:
            errors.append(error)
            continue
        if errors:
            log.warning(
                "Using the %s CPU kernels, which are slower than the %s ones: %s.",
                name,
                names[0],
                errors[0],
            )
        return kernels
    log.warning(
        "Decoding in plain PyTorch, which is slower than specdec's CPU kernels: %s.", errors[-1]
    )
    return None


def _load(name: str) -> ctypes.CDLL:
    """Load the kernel library for one instruction set, and compile it first if it is not cached."""
    flags = [*FLAGS.split(), *OPENMP.split(), *INSTRUCTION_SETS[name].values()]
    sources = [path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    # A home folder may be shared by machines of several kinds.
    build_key = (sources, flags, sys.platform, platform.machine(), platform.libc_ver())
    path = cache_path("kernels", build_key, ".so")
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    _compile(flags, path)
    except OSError as error:
        raise Unavailable(
            f"{first_line(error)}. Set {CACHE_VARIABLE} to a folder that can be written"
        ) from error
    try:
        kernels = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(
            f"{first_line(error)}. Delete {path}, so that it is built again"
        ) from error
    kernels.start.restype = ctypes.c_bool
    if not kernels.start():
        raise Unavailable("the operating system does not allow these instructions")
    return kernels


def _compile(flags: list[str], path: Path) -> None:
    """Compile kernels.cpp with these flags into the shared library `path`."""
    default_compiler = next(filter(shutil.which, ("g++", "clang++")), "c++")
    compiler = shlex.split(os.environ.get("CXX", "")) or [default_compiler]
    if not shutil.which(compiler[0]):
        raise Unavailable("they need a C++ compiler. Install g++, or name another in CXX")
    log.info("Compiling the CPU kernels, once. This takes a few seconds.")
    with TemporaryDirectory() as folder:
        built = Path(folder, path.name)
        command = [*compiler, *flags, str(SOURCES / "kernels.cpp"), "-o", str(built)]
        finished = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if finished.returncode:
            cause = next(
                (line for line in finished.stderr.splitlines() if "error" in line), "no message"
            )
            raise Unavailable(
                f"{compiler[0]} failed ({cause[:200]}). Name a newer compiler, with OpenMP, in CXX"
            )
        with atomic_write(path) as scratch:
            shutil.copy(built, scratch)
