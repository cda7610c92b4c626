"""The report of `mmexport bench`, for people."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmexport.runtime.summary import size_text

_COLUMNS = ("preprocess", "tower", "prefill", "first_token", "decode", "request")


def lines_of(report: Mapping[str, Any]) -> Iterator[str]:
    scheme = "" if report["scheme"] == "none" else f" with {report['scheme']}"
    yield (
        "{target}, {dtype}{0}: {prompt_tokens} prompt tokens, {new_tokens} new tokens, "
        "{threads} threads, median of {runs} runs".format(scheme, **report)
    )
    yield _row("", [column.replace("_", " ") for column in _COLUMNS])
    for name in filter(report.__contains__, ("mmexport", "transformers")):
        *before, rate, whole = report[name].values()
        yield _row(name, [*(f"{s:.3f} s" for s in before), f"{rate:.1f} tok/s", f"{whole:.2f} s"])
    if ratios := report.get("speedup"):
        yield _row("speed-up", [f"{ratios[c]:.2f}x" if c in ratios else "" for c in _COLUMNS])
        yield f"the two answers' tokens {'are equal' if report['same_tokens'] else 'differ'}"
    peaks = (f"{size_text(size)} on the {where}" for where, size in report["peak_bytes"].items())
    yield f"loading and answering took at most {' and '.join(peaks)}"
    ceilings = report["ceilings"]
    yield (
        f"decoding reads {size_text(ceilings['bytes_per_token'])} a token: "
        f"{ceilings['decode_share']:.0%} of the {size_text(ceilings['bandwidth_bytes_per_second'])}"
        "/s measured here"
    )
    if "flops" in ceilings:
        yield (
            f"the tower runs at {ceilings['tower_share']:.0%} of the "
            f"{ceilings['flops'] / 1e9:,.0f} GFLOP/s of an fp32 matmul"
        )


def _row(name: str, cells: list[str]) -> str:
    return f"{name:12}" + "".join(f"{cell:>13}" for cell in cells)
