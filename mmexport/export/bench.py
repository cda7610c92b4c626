"""`mmexport bench`: a bundle and its baseline, timed turn about on the same request."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, astuple, dataclass
from typing import Any

from mmexport.export import meters
from mmexport.export.ceilings import bytes_per_token, tower_flops
from mmexport.runtime.backends.cuda import Cuda
from mmexport.runtime.backends.memory import HOST
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.choosing import Chosen
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.loading import load_model
from mmexport.runtime.manifest import Manifest, Source
from mmexport.runtime.media.threads import compute_threads
from mmexport.runtime.messages import Messages, read_messages
from mmexport.runtime.model import LoadedModel
from mmexport.runtime.result import finish
from mmexport.runtime.sampling import RequestSettings, override


@dataclass(frozen=True)
class Timing:
    """The first three make up the time to the first token."""

    preprocess_seconds: float
    tower_seconds: float
    prefill_seconds: float
    first_token_seconds: float
    decode_tokens_per_second: float
    request_seconds: float


Contender = Callable[[], tuple[list[int], Timing]]


def bench(
    bundle: Bundle,
    chosen: Chosen,
    messages: Messages,
    new_tokens: int,
    runs: int,
    baseline: Source | None,
    progress: Callable[[str], None],
    peers: Mapping[str, Contender] | None = None,
) -> dict[str, Any]:
    """Medians over `runs`, after a warm-up. End tokens are ignored, so the work is always equal."""
    manifest = bundle.manifest
    manifest.require_text()
    on_gpu = {chosen.tower, chosen.decoder} != {Target.CPU}
    gpus = [Cuda(device) for device in chosen.devices] if on_gpu else []
    progress("warming up")
    with (
        meters.peak_memory(meters.resident_bytes) as host_peak,
        meters.peak_memory(lambda: sum(map(meters.gpu_bytes, gpus))) as gpu_peak,
    ):
        model = load_model(bundle, chosen)
        prompt = model.prompter(read_messages(messages))
        _check_room(len(prompt), new_tokens, manifest.limits.max_context)
        contenders: dict[str, Contender] = {"mmexport": contender_of(model, messages, new_tokens)}
        warm_ups = {"mmexport": contenders["mmexport"]()[0]}
    if baseline is not None:
        contenders["transformers"] = _transformers(bundle, chosen, baseline, messages, new_tokens)
    contenders |= peers or {}
    warm_ups |= {name: each()[0] for name, each in contenders.items() if name not in warm_ups}

    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    bandwidths, memory = [], model.decoder.runner.last_memory
    for run in range(runs):
        progress(f"run {run + 1} of {runs}")
        bandwidths.append(meters.bandwidth(memory))
        for name, contender in contenders.items():
            timings[name].append(contender()[1])
    medians = {name: _median(each) for name, each in timings.items()}
    ours, bandwidth = medians["mmexport"], statistics.median(bandwidths)
    read = bytes_per_token(manifest, len(prompt) + new_tokens // 2)
    ceilings = {
        "bandwidth_bytes_per_second": bandwidth,
        "bytes_per_token": read,
        "decode_share": ours.decode_tokens_per_second * read / bandwidth,
    }
    if ours.tower_seconds and model.tower.runner.last_memory is HOST:
        ceilings["flops"] = flops = meters.host_flops()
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


def greedy_in_full(manifest: Manifest, new_tokens: int) -> RequestSettings:
    return override(
        manifest.sampling.model_copy(update={"end_token_ids": (), "stop": ()}),
        {"max_new_tokens": new_tokens, "temperature": 0, "repetition_penalty": 1},
    )


def contender_of(model: LoadedModel, messages: Messages, new_tokens: int) -> Contender:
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


def _transformers(
    bundle: Bundle, chosen: Chosen, source: Source, messages: Messages, new_tokens: int
) -> Contender:
    import torch  # only a baseline needs it

    from mmexport.export.reference import Reference

    torch.set_num_threads(compute_threads())  # as ONNX Runtime, which ignores OMP_NUM_THREADS
    manifest = bundle.manifest
    reference = Reference(
        source, manifest, manifest.precision, on_gpu=chosen.decoder != Target.CPU, for_timing=True
    )

    def theirs() -> tuple[list[int], Timing]:
        started = time.perf_counter()
        token_ids, (prepared, encoded, first, *_, last) = reference.timed(
            read_messages(messages), new_tokens
        )
        stages = prepared - started, encoded - prepared, first - encoded
        rate, elapsed = (new_tokens - 1) / (last - first), time.perf_counter() - started
        return token_ids, Timing(*stages, first - started, rate, elapsed)

    return theirs


def _median(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*map(astuple, timings), strict=True)))
