"""`mmexport bench`: times a bundle and its baseline in turns, on the same request."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, astuple, dataclass
from typing import Any

from mmexport.diagnostics.roofline import (
    bandwidth,
    bytes_per_token,
    gpu_bytes,
    host_flops,
    peak_memory,
    resident_bytes,
    tower_flops,
)
from mmexport.runtime.backends.base import HOST
from mmexport.runtime.backends.cuda import Cuda
from mmexport.runtime.backends.selection import select_backends
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest, Source
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import Messages, read_messages
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.result import finish
from mmexport.runtime.sampling.params import SamplingParams, resolve_params
from mmexport.runtime.utils import compute_threads, size_text

_COLUMNS = ("preprocess", "tower", "prefill", "first_token", "decode", "request")


@dataclass(frozen=True)
class Timing:
    """The timings of one request. The first three fields add up to the time to first token."""

    preprocess_seconds: float
    tower_seconds: float
    prefill_seconds: float
    first_token_seconds: float
    decode_tokens_per_second: float
    request_seconds: float


Contender = Callable[[], tuple[list[int], Timing]]


def bench(
    bundle: Bundle,
    options: LoadOptions,
    messages: Messages,
    new_tokens: int,
    runs: int,
    baseline: Source | None,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Report median timings over `runs`, after a warm-up.

    End tokens are ignored, so that every run does the same work.
    """
    manifest = bundle.manifest
    manifest.require_text()
    chosen = select_backends(bundle, options)
    on_gpu = {chosen.tower, chosen.decoder} != {Target.CPU}
    gpus = [Cuda(device) for device in chosen.devices] if on_gpu else []
    progress("warming up")
    with (
        peak_memory(resident_bytes) as host_peak,
        peak_memory(lambda: sum(map(gpu_bytes, gpus))) as gpu_peak,
    ):
        model = Executor.load_on(bundle, chosen, options.without_caches())
        prompt = model.prompt_builder(read_messages(messages))
        _check_room(len(prompt), new_tokens, manifest.limits.max_context)
        contenders: dict[str, Contender] = {"mmexport": contender_of(model, messages, new_tokens)}
        warm_ups = {"mmexport": contenders["mmexport"]()[0]}
    if baseline is not None:
        contenders["transformers"] = transformers_contender(
            manifest, baseline, chosen.decoder != Target.CPU, messages, new_tokens
        )
    warm_ups |= {name: each()[0] for name, each in contenders.items() if name not in warm_ups}

    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    bandwidths, memory = [], model.decoder.runner.last_memory
    for run in range(runs):
        progress(f"run {run + 1} of {runs}")
        bandwidths.append(bandwidth(memory))
        for name, contender in contenders.items():
            timings[name].append(contender()[1])
    medians = {name: median_of(each) for name, each in timings.items()}
    ours, memory_rate = medians["mmexport"], statistics.median(bandwidths)
    read = bytes_per_token(manifest, len(prompt) + new_tokens // 2)
    ceilings = {
        "bandwidth_bytes_per_second": memory_rate,
        "bytes_per_token": read,
        "decode_share": ours.decode_tokens_per_second * read / memory_rate,
    }
    if ours.tower_seconds and model.tower.runner.last_memory is HOST:
        ceilings["flops"] = flops = host_flops()
        ceilings["tower_share"] = tower_flops(manifest, prompt) / ours.tower_seconds / flops
    report: dict[str, Any] = {
        "target": str(chosen.decoder),
        "tower_backend": str(chosen.tower),
        "dtype": str(manifest.precision),
        "scheme": str(manifest.decoder.scheme),
        "prompt_tokens": len(prompt),
        "new_tokens": new_tokens,
        "runs": runs,
        "threads": compute_threads(),
        **{name: asdict(timing) for name, timing in medians.items()},
        "peak_bytes": {"host": host_peak.bytes} | ({"gpu": gpu_peak.bytes} if gpus else {}),
        "ceilings": ceilings,
    }
    if baseline is not None:
        report["speedup"] = speedup(ours, medians["transformers"])
        report["same_tokens"] = warm_ups["mmexport"] == warm_ups["transformers"]
    return report


def speedup(ours: Timing, theirs: Timing) -> dict[str, float]:
    tower = {"tower": theirs.tower_seconds / ours.tower_seconds} if ours.tower_seconds else {}
    return tower | {
        "first_token": theirs.first_token_seconds / ours.first_token_seconds,
        "decode": ours.decode_tokens_per_second / theirs.decode_tokens_per_second,
        "request": theirs.request_seconds / ours.request_seconds,
    }


def _check_room(prompt_tokens: int, new_tokens: int, context: int) -> None:
    if prompt_tokens + new_tokens > context:
        raise MMExportError(
            f"{prompt_tokens:,} prompt tokens and {new_tokens:,} new ones do not fit this bundle's "
            f"{context:,}: lower --max-new-tokens"
        )


def greedy_in_full(manifest: Manifest, new_tokens: int) -> SamplingParams:
    """Greedy sampling parameters that generate exactly `new_tokens`, ignoring every stop."""
    return resolve_params(
        manifest.sampling.model_copy(update={"end_token_ids": (), "stop": ()}),
        {"max_new_tokens": new_tokens, "temperature": 0, "repetition_penalty": 1},
    )


def contender_of(model: Executor, messages: Messages, new_tokens: int) -> Contender:
    """A function that answers the request once, and returns the token ids and the timings."""
    sampling = greedy_in_full(model.manifest, new_tokens)

    def ours() -> tuple[list[int], Timing]:
        started = time.perf_counter()
        turns = read_messages(messages)
        reading = time.perf_counter() - started
        result = finish(model.answer(turns, sampling))
        before, first = reading + result.preprocess_seconds, reading + result.first_token_seconds
        stages = before, result.tower_seconds, first - before - result.tower_seconds
        elapsed = time.perf_counter() - started
        return result.token_ids, Timing(*stages, first, result.decode_tokens_per_second, elapsed)

    return ours


def transformers_contender(
    manifest: Manifest, source: Source, on_gpu: bool, messages: Messages, new_tokens: int
) -> Contender:
    import torch  # only a baseline needs it

    from mmexport.export.verify.reference import Reference

    torch.set_num_threads(compute_threads())  # match ONNX Runtime, which ignores OMP_NUM_THREADS
    reference = Reference(source, manifest, manifest.precision, on_gpu=on_gpu, for_timing=True)

    def theirs() -> tuple[list[int], Timing]:
        started = time.perf_counter()
        token_ids, (prepared, encoded, first, *_, last) = reference.timed(
            read_messages(messages), new_tokens
        )
        stages = prepared - started, encoded - prepared, first - encoded
        rate, elapsed = (new_tokens - 1) / (last - first), time.perf_counter() - started
        return token_ids, Timing(*stages, first - started, rate, elapsed)

    return theirs


def median_of(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*map(astuple, timings), strict=True)))


def report_lines(report: Mapping[str, Any]) -> Iterator[str]:
    scheme = "" if report["scheme"] == "none" else f" with {report['scheme']}"
    yield (
        "{target}, {dtype}{0}: {prompt_tokens} prompt tokens, {new_tokens} new tokens, "
        "{threads} threads, median of {runs} runs".format(scheme, **report)
    )
    yield _row("", [column.replace("_", " ") for column in _COLUMNS])
    for name in filter(report.__contains__, ("mmexport", "transformers")):
        *before, rate, whole = report[name].values()
        yield _row(name, [*(f"{s:.3f} s" for s in before), f"{rate:.1f} tok/s", f"{whole:.2f} s"])
    if ratios := report.get("speedup"):
        yield _row("speed-up", [f"{ratios[c]:.2f}x" if c in ratios else "" for c in _COLUMNS])
        yield f"the two answers' tokens {'are equal' if report['same_tokens'] else 'differ'}"
    peaks = (f"{size_text(size)} on the {where}" for where, size in report["peak_bytes"].items())
    yield f"loading and answering took at most {' and '.join(peaks)}"
    ceilings = report["ceilings"]
    yield (
        f"decoding reads {size_text(ceilings['bytes_per_token'])} a token: "
        f"{ceilings['decode_share']:.0%} of the {size_text(ceilings['bandwidth_bytes_per_second'])}"
        "/s measured here"
    )
    if "flops" in ceilings:
        yield (
            f"the tower runs at {ceilings['tower_share']:.0%} of the "
            f"{ceilings['flops'] / 1e9:,.0f} GFLOP/s of an fp32 matmul"
        )


def _row(name: str, cells: list[str]) -> str:
    return f"{name:12}" + "".join(f"{cell:>13}" for cell in cells)
