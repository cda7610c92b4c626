"""Times contenders in turns, so that a shared machine's slow spells fall on all of them alike."""

import statistics
import sys
import time

from mmexport.diagnostics.bench import Timing


def through(pipeline, messages, **settings):
    """A contender that asks a `Pipeline`, as a program would. It gives the result and timings."""

    def answer():
        started = time.perf_counter()
        result = pipeline.generate(messages, **settings)
        whole, rate = time.perf_counter() - started, result.decode_tokens_per_second
        first, tower = whole - (len(result.token_ids) - 1) / rate, result.tower_seconds
        stages = result.preprocess_seconds, tower, first - result.preprocess_seconds - tower
        return result, Timing(*stages, first, rate, whole)

    return answer


def in_turns(contenders, runs):
    """Each one's first answer, which warms it up, and its timing in each later run."""
    answers = {name: contender()[0] for name, contender in contenders.items()}
    timings = {name: [] for name in contenders}
    for run in range(runs):
        print(f"run {run + 1} of {runs}", file=sys.stderr)
        for name, contender in contenders.items():
            timings[name].append(contender()[1])
    return answers, timings


def spread(values, digits=2, unit=""):
    """The median, and in brackets the least and the most."""
    median, least, most = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{median}{unit} ({least} to {most})"
