"""Our own CPU kernels for matmuls and attention, which ONNX Runtime runs as custom operators.

They are the C files in this folder. The first use compiles them for this CPU, and the cache keeps
the result. A bundle holds no code: it only has a second graph that names these operators.
"""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from pathlib import Path

from mmexport.runtime.backends.mapped_files import file_in_memory
from mmexport.runtime.disk_cache import DiskCacheEntry
from mmexport.runtime.utils import env_flag, key_of

_FOLDER = Path(__file__).parent
_FLAGS = "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"
_DIGEST_BYTES = hashlib.sha256().digest_size
_lock = threading.Lock()

logger = logging.getLogger("mmexport")


class Kernels:
    """The loaded library."""

    def __init__(self, library: bytes, instructions: str) -> None:
        self.instructions = instructions
        self.digest = hashlib.sha256(library).hexdigest()[:12]
        # From memory, since the cache may be off, and a temporary folder may forbid running code.
        with open(file_in_memory("mmexport-kernels"), "wb", closefd=False) as file:
            file.write(library)
            self.path = f"/proc/self/fd/{file.fileno()}"
        self._library = ctypes.CDLL(self.path)

    @contextmanager
    def reading(self, weights: Path) -> Iterator[None]:
        """Sessions that this thread opens in the block take their matrices from `weights`."""
        with weights.open("rb") as file:
            self._library.use_weights_file(file.fileno())
            try:
                yield
            finally:
                self._library.use_weights_file(-1)


def find_kernels() -> Kernels | str:
    """The kernels, or the reason why they cannot run here."""
    if not env_flag("MMEXPORT_CPU_KERNELS", default=True):
        return "MMEXPORT_CPU_KERNELS turns them off"
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "they are for Linux on x86-64"
    with _lock:
        return _loaded(os.environ.get("CC") or "cc")


@cache
def _loaded(compiler: str) -> Kernels | str:
    try:
        words = shlex.split(compiler)  # such as `ccache gcc -march=haswell`, whose options win
        program = [*takewhile(lambda word: not word.startswith("-"), words)]
        if not (program and shutil.which(program[0])):
            raise OSError(
                f"there is no C compiler named {compiler}: install gcc or clang, or set CC"
            )
        command = [*program, "-march=native", *_FLAGS, *words[len(program) :]]
        macros = _output_of(*command, "-dM", "-E", "-x", "c", os.devnull)
        if (instructions := _instructions(set(macros.split()))) is None:
            return "they need a CPU with AVX2"
        return Kernels(_library(command, macros), instructions)
    except subprocess.CalledProcessError as error:
        problems = [line for line in error.stderr.splitlines() if "error" in line]
        reason = f"{compiler} failed ({problems[0] if problems else error.stderr.strip()})"
    except (OSError, ValueError) as error:
        reason = str(error)
    logger.warning("the CPU will be slower without mmexport's own kernels, because %s", reason)
    return reason


def _instructions(macros: set[str]) -> str | None:
    if "__AVX512BW__" in macros:
        return "AVX-512 VNNI" if "__AVX512VNNI__" in macros else "AVX-512"
    if {"__AVX2__", "__FMA__"} <= macros:
        return "AVX-VNNI" if "__AVXVNNI__" in macros else "AVX2"
    return None


def _library(command: list[str], macros: str) -> bytes:
    """The compiled library. `macros` tell this compiler and this CPU from others."""
    sources = sorted(_FOLDER.glob("*.[ch]"))
    key = key_of(command, sorted(macros.splitlines()), [path.read_bytes() for path in sources])
    entry = DiskCacheEntry("cpu-kernels", key, os.getuid())
    cached = entry.read(only_own=True)
    digest, library = cached[:_DIGEST_BYTES], cached[_DIGEST_BYTES:]
    if digest == hashlib.sha256(library).digest():  # loading a damaged one would end the process
        return library
    with tempfile.TemporaryDirectory() as folder:
        target, units = Path(folder, "kernels.so"), (p for p in sources if p.suffix == ".c")
        _output_of(*command, "-shared", "-fPIC", "-o", target, *units, "-lm")
        library = target.read_bytes()
    entry.write(hashlib.sha256(library).digest() + library)
    return library


def _output_of(*command: str | Path) -> str:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, check=True, errors="replace"
    ).stdout
