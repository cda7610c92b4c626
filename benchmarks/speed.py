"""fp32 and w8a8 bundles on the CPU, beside transformers in fp32 and, for SmolVLM, llama.cpp."""

import argparse
import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.commands import mmexport, scratch_folder
from benchmarks.quantization import MODEL, write_requests
from mmexport.calibration.samples import PROMPT
from mmexport.diagnostics.bench import Timing, bench, contender_of, speedup
from mmexport.diagnostics.roofline import bytes_per_token
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.options import LoadOptions
from tests.helpers import published
from tests.helpers.media_files import write_audio
from tests.helpers.support import CAT, PHOTOS, ask, speech

SMOLVLM, NEW_TOKENS = "SmolVLM-256M", 64
MODELS, SCHEMES = (SMOLVLM, "Qwen2-VL-2B", "GLM-ASR-Nano"), ("fp32", "w8a8")
RATIOS = ("tower", "first_token", "decode", "request")
CPU = LoadOptions(target=Target.CPU).without_caches()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=SMOLVLM, help="others: random weights")
    parser.add_argument("--scheme", action="append", choices=SCHEMES, help="default: both")
    parser.add_argument("--runs", type=int, default=9, help="timed, after one warm-up")
    parser.add_argument("--llama-cpp", nargs=3, metavar=("MTMD_CLI", "MODEL.gguf", "MMPROJ.gguf"))
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    parser.add_argument("--keep", type=Path, help="a folder of bundles, to fill or to use again")
    options = parser.parse_args()
    if options.llama_cpp and options.model != SMOLVLM:
        parser.error(f"--llama-cpp goes with {SMOLVLM}")
    return options


def prepare(model, folder):
    """The checkpoint, the options that build it, its samples and the request."""
    folder.mkdir(parents=True, exist_ok=True)
    if model == SMOLVLM:
        samples = write_requests(folder / "requests.jsonl")
        return MODEL, ["--max-image-tokens", 64], samples, ask(PROMPT, CAT)
    if not (source := folder / model).exists():
        published.write(model, source)
    (samples := folder / f"{model} samples").mkdir(exist_ok=True)  # few: the weights are random
    if "ASR" in model:
        for seconds in (9, 20):
            write_audio(samples / f"{seconds}.wav", speech(seconds), 16000, "pcm_s16le")
        return source, [], samples, ask("Transcribe this.", {"audio": speech(30)})
    for name in ("chelsea.png", "coffee.png"):
        shutil.copy(PHOTOS / name, samples)
    return source, ["--max-context", 8192, "--max-image-tokens", 1280], samples, ask(PROMPT, CAT)


def bundles_of(options, folder):
    """By name, with the request that they answer."""
    source, limits, samples, messages = prepare(options.model, folder)
    bundles = {}
    for scheme in options.scheme or SCHEMES:
        if not (path := folder / f"{options.model} {scheme}").exists():
            quantize = ["--quantize", scheme, "--calibration", samples] * (scheme != "fp32")
            run = mmexport("build", source, "-o", path, "--target", "cpu", *limits, *quantize)
            print(f"building {scheme}: {run.seconds:.0f} s, {run.peak_gb:.1f} GB", flush=True)
        bundles[f"mmexport {scheme}"] = Bundle.open(path)
    return bundles, messages


def measure(options, folder):
    """All sides take turns in one rotation. Prints a table, and returns each one's timing."""
    bundles, messages = bundles_of(options, folder)
    (first, bundle), *others = bundles.items()
    peers = {name: contender_of(Executor.load(b, CPU), messages, NEW_TOKENS) for name, b in others}
    if options.llama_cpp:
        peers["llama.cpp"] = llama_cpp.contender(*options.llama_cpp, CAT, PROMPT, NEW_TOKENS)
    baseline, progress = bundle.manifest.source, partial(print, file=sys.stderr)
    report = bench(bundle, CPU, messages, NEW_TOKENS, options.runs, baseline, progress, peers)
    report[first] = report["mmexport"]
    timings = {name: Timing(**report[name]) for name in (first, "transformers", *peers)}
    bandwidth = report["ceilings"]["bandwidth_bytes_per_second"]
    print(f"\n{report['threads']} threads, {bandwidth / 1e9:.1f} GB/s\n")
    print(f"| | {' | '.join(RATIOS)} | share of bandwidth |\n{'|---' * 6}|".replace("_", " "))
    for name, bundle in bundles.items():
        read = bytes_per_token(bundle.manifest, report["prompt_tokens"] + NEW_TOKENS // 2)
        own = timings[name]
        print(row_of(name, own), f"{own.decode_tokens_per_second * read / bandwidth:.0%} |")
        for other in (each for each in timings if each not in bundles):
            print(row_of(other, timings[other], speedup(own, timings[other])), "|")
    return timings


def row_of(name, timing, ratios=None):
    cells = [f"{timing.tower_seconds:.2f} s", f"{timing.first_token_seconds:.2f} s"]
    cells += [f"{timing.decode_tokens_per_second:.1f} tok/s", f"{timing.request_seconds:.2f} s"]
    if ratios:
        cells = [f"{own} (**{ratios[key]:.2f}x**)" for own, key in zip(cells, RATIOS, strict=True)]
    return f"| {name} | {' | '.join(cells)} |"


def draw(timings, title, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = sorted(timings, key=lambda name: -timings[name].request_seconds)
    firsts = [timings[name].first_token_seconds for name in names]
    wholes = [timings[name].request_seconds for name in names]
    axes = (figure := Figure((7, 2.4), layout="tight")).subplots()
    bars = axes.barh(names, wholes, color="#9ecae1", label=f"{NEW_TOKENS} tokens")
    axes.barh(names, firsts, color="#3182bd", label="first token")
    axes.bar_label(bars, fmt=" %.2f s")
    axes.set(title=f"{title} on the CPU: seconds for one request", xmargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mmexport"}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def main():
    options = parse_arguments()
    with scratch_folder(None) as scratch:
        timings = measure(options, options.keep or scratch)
    if options.chart:
        draw(timings, options.model, options.chart)


if __name__ == "__main__":
    main()
