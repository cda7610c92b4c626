"""Starts the worker over the stand-in libraries, and reads what it reports."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests import ROOT
from tests.stand_ins.driver.libraries import build_libraries

WHEEL = Path(sys.prefix, "onnxruntime-gpu")  # where `make test` puts it


@dataclass(frozen=True)
class Provider:
    libraries: Path
    wheel: Path = WHEEL

    def build(self):
        build_libraries(self.wheel, self.libraries)
        return self

    def run(self, *jobs):
        """A report for each job, which holds the arguments of `worker.run`."""
        paths = os.pathsep.join(map(str, (ROOT, self.wheel)))
        process = subprocess.run(
            [sys.executable, "-m", "tests.stand_ins.driver.worker"],
            input=json.dumps(jobs, default=str),
            env=os.environ | {"LD_LIBRARY_PATH": str(self.libraries), "PYTHONPATH": paths},
            capture_output=True,
            encoding="utf-8",
        )
        assert process.returncode == 0, process.stderr
        *printed, reports = process.stdout.splitlines()
        assert not printed, "stdout is for results"
        return json.loads(reports)


def count(calls, *parts):
    """The calls that have one of `parts` in their line. A kernel's has its mangled name."""
    return sum(any(part in line for part in parts) for line in calls)


def captures(calls):
    """The calls that each CUDA graph holds."""
    starts = [index for index, line in enumerate(calls) if line == "begin"]
    return [calls[start + 1 : calls.index("end", start)] for start in starts]


def sizes(calls, kind):
    """In bytes, of each "upload", "download", "copy", "allocate" or "free"."""
    return [int(line.split()[1]) for line in calls if line.startswith(f"{kind} ")]
