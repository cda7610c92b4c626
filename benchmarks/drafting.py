"""Decoding with and without drafts, on trained weights: a page, JSON and free text."""

import argparse
import statistics
import time
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks.commands import mmexport, scratch_folder
from benchmarks.quantization import MODEL
from benchmarks.turns import in_turns, spread, through
from mmexport import Pipeline
from mmexport.runtime.bundle.contract import MOST_DRAFT_TOKENS
from tests.helpers.running import prompt_of
from tests.helpers.support import CAT, PHOTOS, ROCKET, ask

DOCLING, TO_DOCLING = "ibm-granite/granite-docling-258M", "Convert this page to docling."
FIELDS = {
    "invoice_number": "48213",
    "invoice_date": "2026-03-14",
    "customer_name": "Example Trading Ltd",
    "payment_terms": "30 days",
    "currency": "EUR",
    "total_amount": "1,284.50",
}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 40} for name in FIELDS},
    "required": list(FIELDS),
    "additionalProperties": False,
}
COLUMNS = ("request", "tokens", "accepted of drafted", "without, tok/s", "with, tok/s", "speed-up")
WIDTHS = (1, 2, 4, 8)


def invoice():
    draw = ImageDraw.Draw(image := Image.new("RGB", (1024, 512), "white"))
    for row, (name, value) in enumerate(FIELDS.items()):
        text = f"{name.replace('_', ' ').capitalize()}: {value}"
        draw.text((60, 50 + 70 * row), text, "black", font_size=36)
    return image


def requests(pages):
    """By model: each request's name, messages and settings."""
    extract = ask("Extract the invoice's fields as JSON.", invoice())
    yield DOCLING, [(page.name, ask(TO_DOCLING, page), {"max_new_tokens": 1024}) for page in pages]
    sampled = {"max_new_tokens": 128, "temperature": 0.8, "seed": 0}
    yield (
        MODEL,
        [
            ("an invoice as JSON", extract, {"json_schema": SCHEMA}),
            (
                "a description",
                ask("Describe this image in detail.", ROCKET),
                {"max_new_tokens": 128},
            ),
            ("a story, sampled", ask("Write a short story about this image.", CAT), sampled),
        ],
    )


def row_of(name, plain, drafting, messages, settings, runs):
    sides = {side: through(side, messages, **settings) for side in (plain, drafting)}
    answers, timings = in_turns(sides, runs)
    result, rates = (
        answers[drafting],
        [[t.decode_tokens_per_second for t in timings[s]] for s in sides],
    )
    is_same = result.token_ids == answers[plain].token_ids
    return [
        name,
        f"{len(result.token_ids)}{'' if is_same else ', which differ'}",
        f"{result.accepted_tokens} of {result.drafted_tokens}",
        *(spread(each, 1) for each in rates),
        spread([ours / theirs for theirs, ours in zip(*rates, strict=True)], unit="x"),
    ]


def pass_costs(pipeline, context, rounds=30):
    """The time of a pass of each of `WIDTHS` tokens, over that of one token."""
    model, ratios = pipeline._executor, []
    model.decoder.prefill(prompt_of(model, ask(" a" * context)), None)
    for _ in range(rounds):
        seconds = []
        for width in WIDTHS:
            started = time.perf_counter()
            model.decoder.verify([[5] * width], width)
            seconds.append(time.perf_counter() - started)
        ratios.append([each / seconds[0] for each in seconds])
    model.decoder.release(0)
    return ", ".join(f"{statistics.median(each):.2f}" for each in zip(*ratios, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", action="append", type=Path, default=[PHOTOS / "page.png"])
    parser.add_argument("--only", default="", help="the requests whose names hold this text")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--runs", type=int, default=7, help="timed, after one warm-up")
    parser.add_argument("--keep", type=Path, help="a folder of bundles, to fill or to use again")
    options, costs = parser.parse_args(), []
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    with scratch_folder(None) as scratch:
        for model, every in requests(options.page):
            if not (cases := [case for case in every if options.only in case[0]]):
                continue
            if not (
                folder := (options.keep or scratch) / f"{model[-12:]} {options.quantize}"
            ).exists():
                mmexport(
                    "build", model, "-o", folder, "--target", "cpu", "--quantize", options.quantize
                )
            # The caches save only the first token's time, which is not measured here.
            plain, drafting = (Pipeline(folder, draft_tokens=n) for n in (0, MOST_DRAFT_TOKENS))
            for name, messages, settings in cases:
                cells = row_of(name, plain, drafting, messages, settings, options.runs)
                print("|", " | ".join(cells), "|", flush=True)
            costs += [f"{model}, context {n:,}: {pass_costs(drafting, n)}" for n in (300, 1200)]
    print(f"\nA pass of {', '.join(map(str, WIDTHS))} tokens costs:", *costs, sep="\n")


if __name__ == "__main__":
    main()
