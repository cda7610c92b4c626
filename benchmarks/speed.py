"""Bundles on the CPU through `Pipeline`, beside transformers in fp32 and llama.cpp."""

import argparse
import shutil
import statistics
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.commands import mmexport, scratch_folder
from benchmarks.quantization import MODEL, write_requests
from benchmarks.turns import in_turns, spread, through
from mmexport import Pipeline
from mmexport.calibration.samples import PROMPT
from mmexport.diagnostics.bench import median_of, speedup, transformers_contender
from mmexport.diagnostics.roofline import bandwidth, bytes_per_token
from mmexport.runtime.backends.base import HOST
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.utils import compute_threads
from tests.helpers import published
from tests.helpers.media_files import write_audio
from tests.helpers.support import CAT, PHOTOS, ask, photo, speech

SMOLVLM, NEW_TOKENS = "SmolVLM-256M", 64
MODELS, SCHEMES = (SMOLVLM, "Qwen2-VL-2B", "GLM-ASR-Nano"), ("fp32", "w8a8", "int4")
RATIOS = ("tower", "first_token", "decode", "request")
TILES = 3  # the fewest that both sides give an image: llama.cpp adds an overview even to one
PLAIN = {"target": "cpu", "prefix_cache": 0, "tower_cache": 0, "draft_tokens": 0}
IN_FULL = {
    "max_new_tokens": NEW_TOKENS,
    "ignore_eos": True,
    "temperature": 0,
    "repetition_penalty": 1,
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=SMOLVLM, help="others: random weights")
    parser.add_argument("--scheme", action="append", choices=SCHEMES, help="default: all")
    parser.add_argument("--runs", type=int, default=9, help="timed, after one warm-up")
    parser.add_argument("--llama-cpp", nargs=2, metavar=("MTMD_CLI", "MMPROJ.gguf"))
    parser.add_argument(
        "--gguf",
        nargs=2,
        action="append",
        default=[],
        metavar=("SCHEME", "MODEL.gguf"),
        help="llama.cpp's peer of one of our schemes",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    parser.add_argument("--keep", type=Path, help="a folder of bundles, to fill or to use again")
    options = parser.parse_args()
    if bool(options.llama_cpp) != bool(options.gguf) or (options.gguf and options.model != SMOLVLM):
        parser.error(f"--llama-cpp and --gguf go together, and with {SMOLVLM}")
    return options


def prepare(model, folder):
    """The checkpoint, the options that build it, its samples and the request."""
    folder.mkdir(parents=True, exist_ok=True)
    if model == SMOLVLM:
        samples = write_requests(folder / "requests.jsonl")
        photo(CAT).crop((0, 40, 450, 265)).save(image := folder / "wide.png")
        return MODEL, ["--max-image-tokens", 320], samples, ask(PROMPT, str(image))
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
            quantize = ["--quantize", scheme] * (scheme != "fp32")
            quantize += ["--calibration", samples] * (scheme == "w8a8")
            run = mmexport("build", source, "-o", path, "--target", "cpu", *limits, *quantize)
            print(f"building {scheme}: {run.seconds:.0f} s, {run.peak_gb:.1f} GB", flush=True)
        bundles[f"mmexport {scheme}"] = Bundle.open(path)
    return bundles, messages


def measure(options, folder):
    """Prints each side's timings and our speed-ups, and returns each side's medians."""
    bundles, messages = bundles_of(options, folder)
    sides = {
        n: through(Pipeline(b.folder, **PLAIN), messages, **IN_FULL) for n, b in bundles.items()
    }
    first = next(iter(bundles.values())).manifest
    sides["transformers"] = transformers_contender(first, first.source, False, messages, NEW_TOKENS)
    pairs = [(name, "transformers") for name in bundles]
    for scheme, model in options.gguf:
        (binary, projector), name = options.llama_cpp, f"llama.cpp {Path(model).stem}"
        request = folder / "wide.png", PROMPT, NEW_TOKENS, TILES
        sides[name] = llama_cpp.contender(binary, model, projector, *request)
        pairs.append((f"mmexport {scheme}", name))
    answers, timings = in_turns(sides, options.runs)
    rate = statistics.median(bandwidth(HOST) for _ in range(5))
    print(f"\n{compute_threads()} threads, {rate / 1e9:.1f} GB/s\n")
    heading = f"| | {' | '.join(RATIOS).replace('_', ' ')} |"
    print(f"{heading} share of bandwidth |\n{'|---' * 6}|")
    for name, own in timings.items():
        share = ""
        if name in bundles:
            context = answers[name].prompt_tokens + NEW_TOKENS // 2
            read = bytes_per_token(bundles[name].manifest, context)
            share = f"{median_of(own).decode_tokens_per_second * read / rate:.0%}"
        print(f"| {name} | {' | '.join(cells_of(own))} | {share} |")
    print(f"\n{heading}\n{'|---' * 5}|")
    for ours, theirs in pairs:
        ratios = list(map(speedup, timings[ours], timings[theirs]))
        cells = (spread([each[key] for each in ratios], unit="x") for key in RATIOS)
        print(f"| {ours} over {theirs} | {' | '.join(cells)} |")
    return {name: median_of(own) for name, own in timings.items()}


def cells_of(timings):
    yield spread([each.tower_seconds for each in timings], unit=" s")
    yield spread([each.first_token_seconds for each in timings], unit=" s")
    yield spread([each.decode_tokens_per_second for each in timings], 0, " tok/s")
    yield spread([each.request_seconds for each in timings], unit=" s")


def draw(timings, title, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = sorted(timings, key=lambda name: -timings[name].request_seconds)
    firsts = [timings[name].first_token_seconds for name in names]
    wholes = [timings[name].request_seconds for name in names]
    axes = (figure := Figure((7, 3), layout="tight")).subplots()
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
