"""What SmolVLM-256M costs before it answers: its build, the command line, and loading."""

import os
import statistics
from unittest.mock import patch

from benchmarks.commands import mmexport, python, scratch_folder
from benchmarks.quantization import MODEL
from mmexport.runtime.bundle.folder import Bundle
from tests.helpers.support import CAT

RUNS = 5
LOAD = "import sys, os, mmexport; mmexport.Pipeline(sys.argv[1]); os._exit(0)"


def show(name, runs, weights=None):
    seconds, peak = (statistics.median(getattr(r, f) for r in runs) for f in ("seconds", "peak_gb"))
    share = f" ({peak * 1e9 / weights:.2f}x the weights)" if weights else ""
    print(f"| {name} | {seconds:.2f} s | {peak:.2f} GB{share} |", flush=True)


def main():
    print("| | time | peak RSS |\n|---|---|---|")
    show("`mmexport --help`", [mmexport("--help") for _ in range(RUNS)])
    with scratch_folder(None) as scratch:
        for scheme, options in {"fp32": [], "int8": ["--quantize", "int8"]}.items():
            bundle, options = scratch / scheme, [*options, "--max-image-tokens", 64]
            built = mmexport("build", MODEL, "-o", bundle, "--target", "cpu", *options)
            show(f"building {scheme}, with its checks", [built])
            manifest = Bundle.open(bundle).manifest
            weights = sum(manifest.file_sizes[each.weights] for each in manifest.components)
            show("loading it", [python("-c", LOAD, bundle) for _ in range(RUNS)], weights)
            with patch.dict(os.environ, TRT_CACHE_ENABLED="0"):
                show("a copy's first load", [python("-c", LOAD, bundle) for _ in range(3)], weights)
            question = "--image", CAT, "--prompt", "Describe this.", "--max-new-tokens", 64
            show("`mmexport run`", [mmexport("run", bundle, *question) for _ in range(3)], weights)


if __name__ == "__main__":
    main()
