"""SmolVLM-256M under the executor: decoding in a batch, and a follow-up question."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.commands import mmexport, scratch_folder
from benchmarks.quantization import MODEL
from mmexport import Pipeline
from tests.helpers.support import PHOTOS, ask, photo, say

BATCH, NEW_TOKENS = 8, 64
SETTINGS = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}


def decode_rate(pipeline, batch):
    """Of all the answers together, from the last first token to the end."""

    def answer(number):
        pieces = pipeline.stream(ask(f"Write story number {number}."), **SETTINGS)
        return [time.perf_counter() for _ in pieces]

    with ThreadPoolExecutor(batch) as threads:
        times = list(threads.map(answer, range(batch)))
    start, end = max(each[0] for each in times), min(each[-1] for each in times)
    return sum(start < moment <= end for each in times for moment in each) / (end - start)


def first_tokens(pipeline, number):
    """Seconds for a question about a new image, and for the next one."""
    image = photo(PHOTOS / "chelsea.png").crop((number, 0, 440, 300))
    messages = ask("Describe this image in detail.", image)
    first = pipeline.generate(messages, **SETTINGS)
    messages += [say(first.text.lstrip()), *ask("What colour are its eyes?")]
    return first.first_token_seconds, pipeline.generate(
        messages, max_new_tokens=1
    ).first_token_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", help=f"default: one tile, fp32, --max-batch {BATCH}")
    parser.add_argument("--runs", type=int, default=5, help="timed, after one warm-up")
    parser.add_argument("--scratch", help="where to put the bundle meanwhile")
    options = parser.parse_args()
    with scratch_folder(options.scratch) as scratch:
        if not (bundle := options.bundle):
            limits = "--max-image-tokens", 64, "--max-batch", BATCH, "--max-context", 1024
            mmexport("build", MODEL, "-o", bundle := scratch / "bundle", "--target", "cpu", *limits)
        pipeline = Pipeline(bundle)
        runs = [
            (decode_rate(pipeline, 1), decode_rate(pipeline, BATCH), *first_tokens(pipeline, run))
            for run in range(options.runs + 1)
        ]
    alone, together, first, second = map(statistics.median, zip(*runs[1:], strict=True))
    gain = together / alone
    print(f"decode: {alone:.0f} tok/s alone, {together:.0f} in a batch of {BATCH}: {gain:.2f}x")
    print(f"first token: {first:.3f} s, and {second:.3f} s for a follow-up: {first / second:.1f}x")


if __name__ == "__main__":
    main()
