"""Running mmexport's commands, with their time and memory."""

import argparse
import ctypes
import gc
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch


@dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    peak_gb: float  # resident, mapped files included, of the largest process


# A child inherits its parent's peak, so a small process of its own starts and measures it.
_MEASURE = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print("", time.perf_counter() - started, usage.ru_maxrss, sep="\\n")
sys.exit(bool(status))
"""


def python(*arguments):
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    # An ordinary install has bytecode. Without it, each start would time Python's compiler.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    process = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", env=environment)
    output, seconds, kilobytes, _ = process.stdout.rsplit("\n", 3)
    if process.returncode:
        sys.exit(f"{output}python {' '.join(command[4:7])} failed")
    return Run(output, float(seconds), int(kilobytes) * 1024 / 1e9)


def mmexport(*arguments):
    return python("-m", "mmexport", *arguments)


def release_freed_memory():
    """Or the next piece of work would reuse it, and seem to add none."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def parse_arguments(description, models):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", action="append", choices=models, help="default: all")
    parser.add_argument("--scratch", help="where to put the checkpoint and its bundle meanwhile")
    arguments = parser.parse_args()
    return arguments.model or list(models), arguments.scratch


@contextmanager
def scratch_folder(parent):
    """With an engine cache of its own, so that nothing is reused or left behind."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        cache = {"TRT_CACHE_PATH": str(Path(folder, "cache")), "TRT_CACHE_ENABLED": "1"}
        with patch.dict(os.environ, cache):
            yield Path(folder)
