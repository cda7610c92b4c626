"""Checks and times every backend on this machine's GPU against transformers. Needs no network."""

import argparse
import gc
import json
import statistics
import sys
from functools import partial

import torch

from benchmarks import contenders, meters
from benchmarks.commands import scratch_folder
from mmexport.runtime.backends.selection import unusable_reason
from mmexport.runtime.choices import Precision, Target

BATCHES = (1, 16)
BACKENDS = ("torch", *map(str, Target))


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", help="default: Qwen2-VL-2B's size, with random weights")
    parser.add_argument("--toy", action="store_true", help="a tiny model; runs without a GPU too")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="default: all here")
    parser.add_argument("--dtype", type=Precision, choices=list(Precision), help="default: fp16")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=5, help="timed, after one warm-up")
    parser.add_argument("--scratch", help="where to put the checkpoint and its bundle meanwhile")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if options.new_tokens < 2 or options.runs < 1:
        parser.error("there must be at least two new tokens and one run")
    if not (options.toy or torch.cuda.is_available()):
        parser.error("torch finds no GPU here: only --toy runs without one")
    return options


def write_checkpoint(folder, toy):
    from tests import checkpoints, published

    folder.mkdir()
    return checkpoints.qwen2_vl(folder) if toy else published.write("Qwen2-VL-2B", folder)


def measure(load, workload, runs):
    """Memory is watched only while loading and warming up, since watching disturbs the timing.

    That is for one request: in a batch, ours share one image's rows, and transformers' do not.
    """
    with meters.peak_memory(workload.device) as peak:
        contender = load()
        contender.answer(1)
    contender.answer(max(BATCHES))
    timings = {batch: [contender.answer(batch) for _ in range(runs)] for batch in BATCHES}

    def median(batch, field):
        return statistics.median(getattr(timing, field) for timing in timings[batch])

    return {
        "checks": contender.checks(),
        "tower_ms": 1e3 * median(1, "tower_seconds"),
        "prefill_ms": 1e3 * median(1, "prefill_seconds"),
        **{f"decode_{batch}_tokens_per_second": median(batch, "decode_rate") for batch in BATCHES},
        "peak_gb": peak.bytes / 1e9,
    }


def run(options, scratch):
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    precision = options.dtype or (Precision.FP16 if on_gpu else Precision.FP32)
    checkpoint = options.checkpoint or write_checkpoint(scratch / "checkpoint", options.toy)
    workload = contenders.Workload(
        str(checkpoint), precision, device, max(BATCHES), options.new_tokens, scratch
    )
    bandwidth = meters.copy_bandwidth(device, 1 << (24 if options.toy else 30))
    names = options.backend or [name for name in BACKENDS if name != "cpu" or not on_gpu]
    results = {}
    for name in ("transformers", *names):
        print(f"measuring {name}", file=sys.stderr, flush=True)
        if name in list(Target) and (reason := unusable_reason(Target(name))):
            results[name] = {"not_executed": reason}
            continue
        try:
            load = partial(contenders.Transformers, workload)
            if name != "transformers":
                load = workload.torch_loader() if name == "torch" else workload.build(Target(name))
            results[name] = figures = measure(load, workload, options.runs)
            read_per_second = workload.bytes_per_token * figures["decode_1_tokens_per_second"]
            figures["bandwidth_share"] = read_per_second / bandwidth
        except Exception as error:  # such as torch's lack of memory: the others still count
            if name == "transformers":
                raise
            results[name] = {"error": f"{type(error).__name__}: {error}"}
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "dtype": str(precision),
        "prompt_tokens": len(workload.expected.prompt_ids),
        "new_tokens": options.new_tokens,
        "bandwidth_gb_per_second": bandwidth / 1e9,
        "backends": results,
    }


def lines_of(report):
    yield (
        "{device}, {dtype}: {prompt_tokens} prompt tokens, {new_tokens} new ones; a copy moves "
        "{bandwidth_gb_per_second:,.0f} GB/s. In brackets, the speed over transformers'.\n"
    ).format(**report)
    decodes = [f"decode, batch {batch}" for batch in BATCHES]
    columns = ["backend", "tower", "prefill", *decodes, "peak memory", "share of bandwidth"]
    yield f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
    base, notes = report["backends"]["transformers"], [""]
    for name, figures in report["backends"].items():
        if "checks" not in figures:
            notes += [f"{name}: {key.replace('_', ' ')} ({why})" for key, why in figures.items()]
            continue
        notes += [f"{name}: {check}" for check in figures["checks"]]
        times = [f"{part}_ms" for part in ("tower", "prefill")]
        rates = [f"decode_{batch}_tokens_per_second" for batch in BATCHES]
        cells = [f"{figures[key]:,.1f} ms ({base[key] / figures[key]:.2f}x)" for key in times]
        cells += [f"{figures[key]:,.0f} tok/s ({figures[key] / base[key]:.2f}x)" for key in rates]
        cells += [f"{figures['peak_gb']:.2f} GB", f"{figures['bandwidth_share']:.0%}"]
        yield f"| {name} | {' | '.join(cells)} |"
    yield from notes


def main(arguments=None):
    """Returns 1 if a backend that is present failed, or gave other answers than transformers."""
    options = parse_arguments(arguments)
    with scratch_folder(options.scratch) as scratch:
        report = run(options, scratch)
    print(json.dumps(report) if options.json else "\n".join(lines_of(report)))
    results = report["backends"].values()
    return int(any("error" in each or "FAILED" in str(each.get("checks")) for each in results))


if __name__ == "__main__":
    sys.exit(main())
