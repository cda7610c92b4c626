"""What adapters and several answers cost on the CPU, each beside the same work without them."""

import argparse
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.commands import mmexport, scratch_folder
from benchmarks.speed import IN_FULL, MODELS, PLAIN, SMOLVLM, prepare
from benchmarks.turns import in_turns, spread
from mmexport import Pipeline
from tests.helpers import source_model
from tests.helpers.support import ask

BATCH, RANK = 8, 16
ADAPTERS = ("a", "b", "c", "d")
MODULES = {"attention's Q and V": "(q|v)_proj", "every matrix": "_proj"}


def write_adapters(source, folder, modules):
    """Copies of one. It is all random, since the CPU skips the zeros that PEFT starts with."""
    import peft

    if not folder.exists():
        names = rf".*(language|text)_model.*{modules}"
        config = peft.LoraConfig(r=RANK, target_modules=names, init_lora_weights=False)
        model = peft.get_peft_model(source_model.model_of(source), config)
        model.save_pretrained(folder / ADAPTERS[0])
        model.unload()
        for name in ADAPTERS[1:]:
            shutil.copytree(folder / ADAPTERS[0], folder / name)
    return {name: folder / name for name in ADAPTERS}


def timed(pipeline, messages, names=(None,), **settings):
    """A contender that sends one request for each of the adapters' `names`, all at once."""

    def answer(name):
        return pipeline.generate(messages, adapter=name, **IN_FULL | settings)

    def contender():
        started = time.perf_counter()
        with ThreadPoolExecutor(len(names)) as pool:
            results = list(pool.map(answer, names))
        return results, time.perf_counter() - started

    return contender


def report(sides, runs, ratio):
    """Prints each side's `ratio` of its seconds and the first side's."""
    (base, theirs), *others = in_turns(sides, runs)[1].items()
    print(f"{base}: {spread(theirs, unit=' s')}")
    for name, ours in others:
        print(f"  {name}: {spread([*map(ratio, ours, theirs)], unit='x')}", flush=True)


def measure(options, folder):
    source, limits, _, messages = prepare(options.model, folder)
    limits = [*limits, "--max-context", 1024, "--max-batch", BATCH, "--quantize", options.quantize]
    plain, adaptable = (
        folder / f"{options.model} {options.quantize} {n}" for n in (0, len(ADAPTERS))
    )
    for path, more in ((plain, []), (adaptable, ["--max-adapters", len(ADAPTERS)])):
        if not path.exists():
            mmexport("build", source, "-o", path, "--target", "cpu", *limits, *more)
    base, mixed = Pipeline(plain, **PLAIN), ADAPTERS * (BATCH // len(ADAPTERS))
    pipelines = {
        "built for adapters, with none loaded": (Pipeline(adaptable, **PLAIN), [None] * BATCH)
    }
    for name, modules in MODULES.items():
        adapters = write_adapters(source, folder / f"{options.model} {name}", modules)
        pipeline = Pipeline(adaptable, adapters=adapters, **PLAIN)
        pipelines[f"{len(ADAPTERS)} adapters on {name}"] = pipeline, mixed
    print("Throughput, over that of a bundle without adapters:")
    for kind, asked in (("text", ask("Tell a story.")), ("an image each", messages)):
        sides = {f"{BATCH} requests, {kind}": timed(base, asked, [None] * BATCH)}
        sides |= {name: timed(each, asked, names) for name, (each, names) in pipelines.items()}
        report(sides, options.runs, lambda ours, theirs: theirs / ours)
    print("Time, over that of one answer:")
    sides = {
        "one answer about an image": timed(base, messages, temperature=1),
        "n=4": timed(base, messages, temperature=1, n=4),
        "num_beams=4": timed(base, messages, num_beams=4),
    }
    report(sides, options.runs, lambda ours, theirs: ours / theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS[:2], default=SMOLVLM, help="or random weights")
    parser.add_argument("--quantize", choices=("none", "int8"), default="none")
    parser.add_argument("--runs", type=int, default=5, help="timed, after one warm-up")
    parser.add_argument("--keep", type=Path, help="a folder of bundles, to fill or to use again")
    options = parser.parse_args()
    with scratch_folder(None) as scratch:
        measure(options, options.keep or scratch)


if __name__ == "__main__":
    main()
