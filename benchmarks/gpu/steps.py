"""Runs each step in a process of its own, so that a crash or a hang costs only that step.

As a program, this is that process. It writes each fact at once, as a line of JSON.
"""

import importlib
import json
import logging
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu.environment import ROOT
from benchmarks.gpu.job import Job

LOG_LINES = 30  # of a step that failed, in the report


@dataclass
class Outcome:
    name: str
    facts: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None
    log: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.failure is not None or "is_wrong" in self.facts

    def add(self, facts: dict[str, Any]) -> None:
        for name, value in facts.items():
            is_list = isinstance(value, list)
            self.facts[name] = self.facts.get(name, []) + value if is_list else value


@dataclass(frozen=True)
class Steps:
    job: Job
    logs: Path
    timeout: float  # seconds

    def call(self, name: str, function: str, *arguments: object) -> Outcome:
        """`function` is a module of this package and a generator in it, as in `backend.measure`."""
        facts = self.job.scratch / f"{name}.jsonl"
        facts.touch()
        order = json.dumps([function, self.job.model_dump(mode="json"), arguments, str(facts)])
        outcome = self.run(name, [sys.executable, "-uX", "faulthandler", "-m", __name__, order])
        for line in facts.read_text(encoding="utf-8").split("\n")[:-1]:
            outcome.add(json.loads(line))
        return outcome

    def run(self, name: str, command: Sequence[str]) -> Outcome:
        path = self.logs / f"{name.replace(' ', '-')}.log"
        print(f"{name} (its log is {path})", file=sys.stderr, flush=True)
        with path.open("wb") as log:
            try:
                process = subprocess.run(
                    command, stdout=log, stderr=log, cwd=ROOT, timeout=self.timeout
                )
                failure = _failure(process.returncode)
            except subprocess.TimeoutExpired:
                failure = f"it was stopped after {self.timeout:g} s: --timeout allows more"
        if failure is None:
            return Outcome(name)
        return Outcome(name, failure=failure, log=_excerpt(path))


def _failure(status: int) -> str | None:
    if status < 0:
        return f"its process died of {signal.Signals(-status).name}"
    return f"its process exited with {status}" if status else None


def _excerpt(path: Path) -> list[str]:
    """The log's end. In the dump of a crash, the innermost calls come first."""
    lines = path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    crash = next((n for n, line in enumerate(lines) if "Fatal Python error" in line), None)
    start = max(len(lines) - LOG_LINES if crash is None else crash - LOG_LINES // 3, 0)
    return [line[:1000] for line in lines[start : start + LOG_LINES]]


def work(function: str, job: dict[str, Any], arguments: list[Any], path: str) -> None:
    def write(facts: dict[str, Any]) -> None:
        with Path(path).open("a", encoding="utf-8") as file:
            print(json.dumps(facts), file=file)

    class Warnings(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print(record.getMessage())
            write({"warnings": [record.getMessage()]})

    logging.getLogger("mmexport").addHandler(Warnings(logging.WARNING))
    module, name = function.split(".")
    step = getattr(importlib.import_module(f"benchmarks.gpu.{module}"), name)
    for facts in step(Job.model_validate(job), *arguments):
        write(facts)


if __name__ == "__main__":
    work(*json.loads(sys.argv[1]))
