"""The steps that need torch: the two exports, and transformers on the GPU."""

import time
from statistics import median

import numpy as np

from benchmarks.gpu import checks
from benchmarks.gpu.backend import answer, medians
from benchmarks.gpu.job import Facts, Job
from mmexport.diagnostics.roofline import bytes_per_token
from mmexport.export.build import build
from mmexport.export.options import BuildOptions, LimitOptions
from mmexport.export.verify.reference import Reference
from mmexport.runtime.backends.selection import SelectedBackends
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Precision, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import read_messages


def export(job: Job) -> Facts:
    """The CPU bundle and its results, and then the graphs that every backend starts from."""
    context = min(job.contexts)
    limits = LimitOptions(context, 1, job.max_image_tokens)
    options = BuildOptions([Target.CPU], Precision.FP32, limits)
    bundle, _ = build(job.source, job.scratch / "cpu", options, print)
    model = Executor.load_on(bundle, SelectedBackends(Target.CPU, Target.CPU, (0,)))
    prompt = model.prompt_builder(read_messages(job.messages))
    if len(prompt) + job.longest_answer > context:
        raise MMExportError(
            f"{len(prompt):,} prompt tokens and {job.longest_answer:,} new ones do not fit a "
            f"context of {context:,}: lower --max-image-tokens, or raise --max-context"
        )
    np.savez(job.expected, **checks.record(model, prompt, job.longest_answer)._asdict())
    yield {"prompt_tokens": len(prompt), "answer": answer(model, job).text}
    del model
    options = BuildOptions((), job.dtype, job.limits(context), engines=False)
    build(job.source, job.exported, options, print)


def transformers(job: Job) -> Facts:
    manifest, turns = Bundle.open(job.exported).manifest, read_messages(job.messages)
    reference = Reference(job.source, manifest, job.dtype, on_gpu=True, for_timing=True)

    def first_token() -> dict[str, float]:
        started = time.perf_counter()
        prepared, encoded, first = reference.timed(read_messages(job.messages), 1)[1]
        return {
            "first_token_seconds": first - started,
            "tower_seconds": encoded - prepared,
            "prefill_seconds": first - encoded,
        }

    def step_seconds(batch: int) -> float:
        _, _, first, *_, last = reference.timed(turns, job.new_tokens, batch)[1]
        return (last - first) / (job.new_tokens - 1)

    yield medians([first_token() for _ in range(job.runs + 1)][1:])
    rows = reference.inputs(turns)["input_ids"].shape[1] + job.new_tokens // 2
    for batch in job.batches:
        seconds = median([step_seconds(batch) for _ in range(job.runs + 1)][1:])
        read = bytes_per_token(manifest, batch * rows)
        yield {"decode": [{"batch": batch, "step_seconds": seconds, "step_bytes": read}]}
