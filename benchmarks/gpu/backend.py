"""The step that builds, checks and times one backend at one context. It imports no torch."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from time import perf_counter

import numpy as np

from benchmarks.gpu import checks
from benchmarks.gpu.job import Facts, Job
from mmexport.diagnostics.bench import contender_of, greedy_in_full
from mmexport.diagnostics.roofline import bytes_per_token
from mmexport.export.options import BuildOptions
from mmexport.export.rebuild import rebuild
from mmexport.runtime.backends.availability import unusable_reason
from mmexport.runtime.backends.selection import place
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.executor.request import Group, Question, Request
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.result import Result, finish
from mmexport.runtime.runners.tolerances import Check
from mmexport.runtime.sampling.params import resolve_params
from mmexport.runtime.sampling.preamble import Preamble

FIRST_TOKEN = ("first_token_seconds", "tower_seconds", "prefill_seconds")


def measure(job: Job, target: str, context: int) -> Facts:
    target = Target(target)
    if reason := unusable_reason(target):
        yield {"not_executed": reason}
        return
    started, options = perf_counter(), BuildOptions([target], limits=job.limits(context))
    bundle, probes = rebuild(job.exported, job.scratch / f"{target}-{context}", options, print)
    yield {"build_seconds": perf_counter() - started}
    yield from _facts_of(each for each in probes if each.subject.endswith(f", {target}"))
    gc.collect()  # the probes' GPU memory

    print("answering")
    model = load(bundle, target)
    prompt = model.prompt_builder(read_messages(job.messages))
    expected = checks.Expected(**np.load(job.expected))
    yield from _facts_of(checks.check_graphs(model, prompt, expected, job.batches))
    result = answer(model, job)
    yield {"answer": result.text}
    yield from _facts_of([checks.check_answer(model, result.token_ids, expected)])

    print("timing")
    first_token = contender_of(model, job.messages, 1)
    yield medians([vars(first_token()[1]) for _ in range(job.runs + 1)][1:])
    for batch in job.batches:
        runs = [step_seconds(model, prompt, batch, job.new_tokens) for _ in range(job.runs + 1)]
        rows = batch * (len(prompt) + (batch + job.new_tokens) // 2)
        read = bytes_per_token(model.manifest, rows)
        yield {"decode": [{"batch": batch, "step_seconds": median(runs[1:]), "step_bytes": read}]}


def answer(model: Executor, job: Job) -> Result:
    greedy = {"max_new_tokens": job.new_tokens, "temperature": 0, "repetition_penalty": 1}
    settings = resolve_params(model.manifest.sampling, greedy)
    return finish(model.answer(read_messages(job.messages), settings))


def medians(timings: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: median(timing[name] for timing in timings) for name in FIRST_TOKEN}


def _facts_of(made: Iterable[Check]) -> Facts:
    for check in made:
        yield {"checks": [str(check)], **({"is_wrong": True} if check.failed else {})}


def load(bundle: Bundle, target: Target) -> Executor:
    placement = place(bundle.manifest, target, target, (0,))
    for backend in (*placement.tower, *placement.decoder):
        backend.compiles_eagerly = True  # or TensorRT-RTX's general kernels would be timed
    model = Executor(bundle, placement, probes=True)
    model.preload(tower=True)
    return model


def step_seconds(model: Executor, prompt: Prompt, batch: int, tokens: int) -> float:
    """Under the scheduler, sampling included, over the steps that have all of the requests."""
    settings, started = greedy_in_full(model.manifest, tokens + batch + 1), perf_counter()
    room = model.manifest.limits.max_context - len(prompt)
    question = Question(prompt, settings, model.vocabulary, room, started, "", Preamble(), None)
    requests = [Request(question, Group(1)) for _ in range(batch)]
    scheduler = model.scheduler

    def run() -> tuple[float, int]:
        rows = model.tower.encode(prompt.media)
        for request in requests:
            scheduler.add(request)
            request.set_ready(rows, 0, 0)
        while not (requests[-1].token_ids or requests[-1].done):
            scheduler.step()
        steps, since = 0, perf_counter()
        # The step in which a request ends also moves another's cache, so it is left out.
        while len(requests[0].token_ids) < tokens + batch and not requests[0].done:
            scheduler.step()
            steps += 1
        seconds = perf_counter() - since
        while scheduler.has_work:
            scheduler.step()
        return seconds, steps

    seconds, steps = model.loop.call(run)
    for request in requests:
        finish(request.group.stream())  # raises what the scheduler caught
    return seconds / steps
