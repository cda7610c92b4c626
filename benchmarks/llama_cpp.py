"""llama.cpp's `llama-mtmd-cli` as a contender, timed by its own clock and without its loading."""

import re
import subprocess

from mmexport.diagnostics.bench import Timing
from mmexport.runtime.utils import compute_threads


def contender(binary, model, projector, image, prompt, new_tokens):
    command = [binary, "--model", model, "--mmproj", projector, "--image", image]
    command += ["--n-predict", new_tokens, "--threads", compute_threads(), "--temp", 0]
    command += ["--ignore-eos", "--prompt", prompt, "--perf", "--log-verbosity", 4]

    def answer():
        run = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
        return [], timing_in(run.stdout + run.stderr, new_tokens)

    return answer


def timing_in(log, new_tokens):
    """It adds an overview even to a single tile, so its prompt's time is taken for each tile."""
    towers = [int(ms) / 1e3 for ms in re.findall(r"encoding done in (\d+) ms", log)]
    if len(towers) > 2:
        raise SystemExit(
            f"llama.cpp encoded {len(towers)} tiles, which slows its decoding: convert the "
            "projector with size.longest_edge set to 512 in preprocessor_config.json"
        )
    (prompt_ms,) = re.findall(r"prompt eval time = +([\d.]+) ms", log)
    (rate,) = map(float, re.findall(r": +eval time = .* ([\d.]+) tokens per second", log))
    tower, first = sum(towers) / len(towers), float(prompt_ms) / 1e3 / len(towers)
    return Timing(0, tower, first - tower, first, rate, first + (new_tokens - 1) / rate)
