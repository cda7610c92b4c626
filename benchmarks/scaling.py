"""Time and memory at a usual size and at ten times that, with two layers of published widths."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.commands import mmexport, release_freed_memory, scratch_folder
from mmexport import Pipeline
from mmexport.diagnostics.roofline import peak_memory, resident_bytes
from mmexport.export.options import LimitOptions
from mmexport.export.portable.source_model import plan_manifest, read_source
from mmexport.export.portable.trace import assemble
from mmexport.export.portable.weights import WeightStore
from mmexport.graphs.blocks import weights_of
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Precision
from tests.helpers import checkpoints, published
from tests.helpers.support import CAT, ask, pan, photo, speech

RUNS, FP32 = 3, Precision.FP32


def opened(source, scratch, *options):
    mmexport("build", source, "-o", bundle := scratch / "bundle", "--target", "cpu", *options)
    return partial(Pipeline, bundle, prefix_cache=0, tower_cache=0)


def answer(messages, pipeline, tokens=1):
    return pipeline.generate(messages, max_new_tokens=tokens, ignore_eos=True)


def together(count, pipeline):
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(lambda n: answer(ask(f"Story {n}."), pipeline, 64), range(count)))


def cost(load, work):
    """Memory is that of a first request, since later ones reuse it."""
    pipeline, seconds = load(), []
    release_freed_memory()
    with peak_memory(resident_bytes) as peak:
        work(pipeline)
    for _ in range(RUNS):
        started = time.perf_counter()
        work(pipeline)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), peak.bytes / 1e6


def compare(name, usual, load, work_of):
    (short, small), (long, large) = (cost(load, work_of(size)) for size in (usual, 10 * usual))
    times = f"{short:.3f} s, {long:.3f} s ({long / short:.1f}x)"
    print(f"| {usual:,} and {10 * usual:,} {name} | {times} | {small:.0f} MB, {large:.0f} MB |")


def smolvlm(scratch):
    source = published.write("SmolVLM-256M", scratch / "smolvlm", layers=2)
    limits = "--max-image-tokens", 64, "--max-batch", 20, "--max-context"
    load, image = opened(source, scratch, *limits, 8192), photo(CAT)
    compare("prompt tokens", 800, load, lambda n: partial(answer, ask("~" * n)))
    compare("images", 2, load, lambda n: partial(answer, ask("", *[image] * n)))
    compare("answers at once", 2, load, lambda n: partial(together, n))
    pipelines = load(), opened(source, scratch, *limits, 256)()
    rates = [
        [answer(ask("Hi"), each, 128).decode_tokens_per_second for each in pipelines]
        for _ in range(15)
    ]
    wide, narrow = np.median(rates, axis=0)
    return f"decoding with --max-context 8192 over 256: {wide / narrow:.2f}x"


def media(scratch):
    for name in ("video", "audio"):
        (scratch / name).mkdir()
    load, frames = opened(checkpoints.qwen2_vl(scratch / "video"), scratch), pan(16, (168, 168))
    frames = [*frames] * 10
    compare("frames", 16, load, lambda n: partial(answer, ask("", {"video": frames[:n]})))
    load = opened(checkpoints.glm_asr(scratch / "audio", seconds=30), scratch)

    def transcription(seconds):
        return partial(Pipeline.transcribe, audio=speech(seconds), max_new_tokens=8)

    compare("seconds of audio", 300, load, transcription)


def tracing(scratch):
    seconds = []
    for layers in (3, 3, 30):  # the first also warms torch up
        source = published.write("SmolVLM-256M", scratch / f"{layers}", layers, sparse=True)
        model = read_source(Source(model=str(source)))
        steps, decoder = (
            model.definition.decoder,
            plan_manifest(model, FP32, LimitOptions()).decoder,
        )
        (store := WeightStore(scratch / "weights", FP32)).write(weights_of(steps), model.checkpoint)
        started = time.perf_counter()
        assemble(decoder, steps, store.tensors, FP32)
        seconds.append(time.perf_counter() - started)
    return f"tracing 3 and 30 layers: {seconds[1]:.2f} s, {seconds[2]:.2f} s"


def main():
    print("| size | time | memory added |\n|---|---|---|")
    with scratch_folder(None) as scratch:
        context = smolvlm(scratch)
        media(scratch)
        print("", context, tracing(scratch), sep="\n")


if __name__ == "__main__":
    main()
