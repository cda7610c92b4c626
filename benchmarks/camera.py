"""Memory while examples/camera.py handles 1,000 frames, of which a third are cancelled."""

import argparse
import io
import sys
import threading
from contextlib import closing, redirect_stderr
from itertools import count

import numpy as np
import psutil

from benchmarks.commands import mmexport, python, scratch_folder
from examples.camera import PROMPT, Camera, watch
from mmexport import Pipeline

SAMPLES = 10
MOST_GROWTH = 1.05  # the allocator may hold a few frames more at one sample than at another
WRITE_CHECKPOINT = """
import pathlib, sys
from tests.helpers.checkpoints import idefics3
idefics3(pathlib.Path(sys.argv[1]))
"""


class Staged:
    """Gives each request a new 720p frame. Every third sees the scene change, and is cancelled."""

    def __init__(self, pipeline, frames):
        self._pipeline, self._frames, self._wanted = pipeline, frames, threading.Semaphore(1)
        self.requests, self.memory = 0, []

    def frames(self):
        noise, level = np.random.default_rng(0).integers(0, 64, (720, 1280, 3), np.uint8), 0
        for number in count():
            self._wanted.acquire()
            if number == self._frames:
                return
            level ^= 128 * (number % 3 == 1)
            yield np.roll(noise, number, axis=1) + np.uint8(level)

    def generate(self, *arguments, **keywords):
        self._wanted.release()  # so that the next frame arrives during this request
        try:
            return self._pipeline.generate(*arguments, **keywords)
        finally:
            self.requests += 1
            if self.requests % (self._frames // SAMPLES) == 0:
                self.memory.append(psutil.Process().memory_info().rss)


def measure(bundle, frames):
    """How many frames were answered, and the resident memory after each tenth of the requests."""
    with Pipeline(bundle, prefix_cache=0, tower_cache=0) as pipeline:
        staged = Staged(pipeline, frames)
        with closing(Camera(staged.frames(), 0.15)) as camera, redirect_stderr(io.StringIO()):
            answered = sum(1 for _ in watch(staged, camera, PROMPT, max_new_tokens=16, timeout=600))
    return answered, staged.memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", help="default: a tiny SmolVLM with random weights")
    parser.add_argument("--frames", type=int, default=1000)
    parser.add_argument("--scratch", help="where to put the checkpoint and its bundle meanwhile")
    options = parser.parse_args()
    if options.frames < SAMPLES:
        parser.error(f"--frames is {options.frames}: give {SAMPLES} or more")
    with scratch_folder(options.scratch) as scratch:
        if not (bundle := options.bundle):
            # In other processes, so that torch's memory hides no growth in this one.
            (checkpoint := scratch / "checkpoint").mkdir()
            python("-c", WRITE_CHECKPOINT, checkpoint)
            mmexport("build", checkpoint, "-o", bundle := scratch / "bundle", "--target", "cpu")
        answered, memory = measure(bundle, options.frames)
    print(f"{answered:,} frames answered, {options.frames - answered:,} cancelled")
    print("RSS in MB:", *(f"{size / 1e6:.0f}" for size in memory))
    growth = max(memory[SAMPLES // 2 :]) / max(memory[: SAMPLES // 2])
    print(f"the second half's peak over the first half's: {growth:.3f}x")
    return int(growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
