"""llama.cpp's `llama-mtmd-cli` as a contender, timed by its own clock.

That leaves out its loading, and its reading and resizing of the image.
"""

import re
import subprocess

from mmexport.diagnostics.bench import Timing
from mmexport.runtime.utils import compute_threads


def contender(binary, model, projector, image, prompt, new_tokens, tiles):
    command = [binary, "--model", model, "--mmproj", projector, "--image", image]
    command += ["--n-predict", new_tokens, "--threads", compute_threads(), "--temp", 0]
    command += ["--ignore-eos", "--prompt", prompt, "--perf", "--log-verbosity", 4]

    def answer():
        run = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
        return [], timing_in(run.stdout + run.stderr, new_tokens, tiles)

    return answer


def timing_in(log, new_tokens, tiles):
    towers = [int(ms) / 1e3 for ms in re.findall(r"encoding done in (\d+) ms", log)]
    if len(towers) != tiles:
        raise SystemExit(
            f"llama.cpp encoded {len(towers)} tiles, and we encode {tiles}: convert the projector "
            "with size.longest_edge set to 1024 in preprocessor_config.json"
        )
    (prompt_ms,) = re.findall(r"prompt eval time = +([\d.]+) ms", log)
    (rate,) = map(float, re.findall(r": +eval time = .* ([\d.]+) tokens per second", log))
    tower, first = sum(towers), float(prompt_ms) / 1e3
    return Timing(0, tower, first - tower, first, rate, first + (new_tokens - 1) / rate)
