"""Reads a choice of pages, written as in a print dialog: `1-3,7,10-`."""

import re
from dataclasses import dataclass

from mmexport.runtime.errors import MMExportError

MOST_RANGES = 1000
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:([-\N{EN DASH}])\s*([0-9]{1,9})?\s*)?")
_OPEN_END = 10**9


@dataclass(frozen=True)
class PageRanges:
    ranges: tuple[range, ...] = (range(1, _OPEN_END),)

    @classmethod
    def parse(cls, given: object, name: str) -> "PageRanges":
        """`given` is text, a page number, a list of either, or None for every page."""
        if given is None:
            return cls()
        pieces = given if isinstance(given, list | tuple | range) else str(given).split(",")
        if len(pieces) > MOST_RANGES:
            raise MMExportError(
                f"{name} has {len(pieces):,} items, and the most is {MOST_RANGES:,}: join "
                "neighbours, as in 1-500"
            )
        ranges = tuple(_range_of(str(piece)) for piece in pieces)
        if not ranges or not all(ranges):
            raise MMExportError(
                f"{name} is {given!r:.80}: give page numbers from 1, and rising ranges, as in "
                "1-3,7,10-"
            )
        return cls(ranges)

    def among(self, count: int) -> list[int]:
        """The chosen numbers that a document of `count` pages has, in its order."""
        if not count:
            raise ValueError("it has no pages")
        numbers = {n for each in self.ranges for n in range(each.start, min(each.stop, count + 1))}
        if not numbers:
            first = min(each.start for each in self.ranges)
            raise ValueError(
                f"it ends at page {count:,}, and the first page asked for is {first:,}"
            )
        return sorted(numbers)


def _range_of(text: str) -> range:
    """Empty if the text is no range of pages."""
    if not (found := _RANGE.fullmatch(text)) or not int(found[1]):
        return range(0)
    first, dash, last = found.groups()
    return range(int(first), _OPEN_END if dash and not last else int(last or first) + 1)
