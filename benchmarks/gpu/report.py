"""The report, in Markdown. It shows whatever the steps have found so far."""

import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from benchmarks.gpu.backend import FIRST_TOKEN
from benchmarks.gpu.environment import ROOT
from benchmarks.gpu.job import Job
from benchmarks.gpu.steps import Outcome

MACHINE, EXPORT, BASELINE = "machine", "CPU bundle", "transformers"
MOST_WARNINGS = 10

Outcomes = Mapping[str, Outcome]


def markdown(job: Job, outcomes: Outcomes, is_whole: bool) -> str:
    title = "# make gpu" if is_whole else "# make gpu (unfinished)"
    parts = [title, _setting(job, outcomes), _table(["step", "result"], _results(outcomes))]
    parts += [*_speed(job, outcomes), "## Details"]
    for outcome in outcomes.values():
        if details := list(_details(outcome)):
            parts += [f"### {outcome.name}", *details]
    return "\n\n".join(parts) + "\n"


def _facts(outcomes: Outcomes, name: str) -> dict[str, Any]:
    return outcomes[name].facts if name in outcomes else {}


def _commit() -> str:
    with suppress(OSError, subprocess.CalledProcessError):  # an archive has no history
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
    return "unknown"


def _setting(job: Job, outcomes: Outcomes) -> str:
    prompt = _facts(outcomes, EXPORT).get("prompt_tokens")
    return (
        f"Commit {_commit().strip()}. {job.checkpoint} in {job.dtype}, on {job.image.name} at up "
        f"to {job.max_image_tokens:,} tokens{f', in a prompt of {prompt:,}' if prompt else ''}. "
        "A number after a backend's name is its `--max-context`."
    )


def _table(columns: list[str], rows: Iterable[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', '/') for cell in row)} |" for row in lines)


def _results(outcomes: Outcomes) -> Iterator[list[str]]:
    for name, outcome in outcomes.items():
        facts = outcome.facts
        if outcome.failed:
            yield [name, f"**FAILED**: {outcome.failure or 'its results differ from the CPU'}"]
        elif "not_executed" in facts:
            yield [name, f"not executed: {facts['not_executed']}"]
        else:
            yield [name, "passed" if "checks" in facts else "done"]


def _speed(job: Job, outcomes: Outcomes) -> Iterator[str]:
    timed = {name: each.facts for name, each in outcomes.items() if FIRST_TOKEN[0] in each.facts}
    if not timed:
        return
    base, bandwidth = _facts(outcomes, BASELINE), _facts(outcomes, MACHINE).get("bandwidth")
    yield "## Speed"
    yield (
        f"Medians of {job.runs} after a warm-up, with about {job.new_tokens} new tokens. In "
        "brackets, the speed over transformers'. The first token includes preprocessing."
        + (f" Percentages are of a copy's {bandwidth / 1e9:,.0f} GB/s." if bandwidth else "")
    )
    columns = ["first token", "tower", "prefill", *(f"decode, batch {n}" for n in job.batches)]
    rows = (
        [
            name,
            *(f"{1e3 * facts[k]:,.1f} ms{_gain(facts[k], base.get(k))}" for k in FIRST_TOKEN),
            *(_decode(facts, base, batch, bandwidth) for batch in job.batches),
        ]
        for name, facts in timed.items()
    )
    yield _table(["backend", *columns], rows)


def _gain(seconds: float, base: float | None) -> str:
    return f" ({base / seconds:.2f}x)" if base else ""


def _decode(
    facts: Mapping[str, Any], base: Mapping[str, Any], batch: int, bandwidth: float | None
) -> str:
    ours, theirs = (
        next((step for step in each.get("decode", ()) if step["batch"] == batch), {})
        for each in (facts, base)
    )
    if not ours:
        return "not timed"
    seconds = ours["step_seconds"]
    share = f", {ours['step_bytes'] / seconds / bandwidth:.0%}" if bandwidth else ""
    return f"{batch / seconds:,.1f} tok/s{_gain(seconds, theirs.get('step_seconds'))}{share}"


def _block(lines: Iterable[str]) -> str:
    return "\n".join(["````", *lines, "````"])


def _details(outcome: Outcome) -> Iterator[str]:
    facts = outcome.facts
    items = [f"built in {facts['build_seconds']:,.0f} s"] if "build_seconds" in facts else []
    items += [f"it says {facts['answer']!r}"] if "answer" in facts else []
    items += facts.get("checks", ())
    warnings = list(dict.fromkeys(facts.get("warnings", ())))
    items += [f"warning: {' '.join(each.split())}" for each in warnings[:MOST_WARNINGS]]
    if len(warnings) > MOST_WARNINGS:
        items.append(f"{len(warnings) - MOST_WARNINGS} more warnings are in the log")
    if items:
        yield "\n".join(f"- {item}" for item in items)
    yield from (_block(lines) for lines in (facts.get("doctor"), outcome.log) if lines)
