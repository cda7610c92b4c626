"""Writes a batch's answers as the rows of a CSV or JSONL file."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from mmexport.runtime.inputs.json_requests import listed
from mmexport.runtime.sampling.schema import branches_of, unwrapped

Row = dict[str, Any]  # `file` and `page`; then an answer's fields and `data`, or `error`

CUT_OFF = "the answer was cut off: raise --max-new-tokens, or the bundle's --max-context"
_OWN_COLUMNS = ("file", "page", "error")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)*")


def fields_of(schema: Mapping[str, Any] | None) -> list[str]:
    """The names of the properties that a schema gives the answer, in its order."""
    root = unwrapped(schema or {})
    branches = branches_of(root, root)
    parts = [part for branch in branches for part in listed(branch.get("allOf"))]
    branches += [each for part in parts for each in branches_of(part, root)]
    declared = (branch.get("properties") for branch in branches)
    return list(dict.fromkeys(n for each in declared if isinstance(each, Mapping) for n in each))


def exceeds(rows: Iterable[Row], fields: Sequence[str]) -> bool:
    """Whether some answer holds more than the columns of `fields` would show."""
    answers = (row["data"] for row in rows if "data" in row)
    return any(not isinstance(each, dict) or each.keys() - fields for each in answers)


def jsonl_lines(rows: Iterable[Row]) -> Iterator[bytes]:
    return (encoded(f"{json.dumps(row, ensure_ascii=False)}\n") for row in rows)


def csv_lines(
    rows: Iterable[Row], fields: Sequence[str], with_text: bool = False
) -> Iterator[bytes]:
    """With a column for each of `fields`. Without any, the answer's text always has one."""
    text = ["text"] * (with_text or not fields)
    names = [f"answer.{n}" if n in (*_OWN_COLUMNS, *text) else n for n in fields] + text
    yield codecs.BOM_UTF8  # without it, Excel assumes a legacy code page
    header: list[object] = ["file", "page", *names, "error"]
    for values in chain([header], (_values_of(row, fields, bool(text)) for row in rows)):
        line = io.StringIO()
        # Quotes keep a cell whole where a spreadsheet also splits at semicolons or tabs.
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, values))
        yield encoded(line.getvalue())


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name may be in any encoding


def _values_of(row: Row, fields: Sequence[str], with_text: bool) -> list[object]:
    data = row["data"] if isinstance(row.get("data"), dict) else {}
    answer = [data.get(name) for name in fields] + [row.get("text", "").strip()] * with_text
    error = row.get("error") or (CUT_OFF if row["finish_reason"] == "length" else None)
    return [row["file"], row["page"], *answer, error]


def _cell(value: object) -> object:
    if isinstance(value, bool | list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\N{REPLACEMENT CHARACTER}")  # which many readers stop at
    return f"'{text}" if _begins_like_formula(text) else text


def _begins_like_formula(text: str) -> bool:
    # Spreadsheets pass over leading spaces, and some take full-width signs too.
    first = unicodedata.normalize("NFKC", text.lstrip()[:1])
    is_sign = first.startswith(("=", "+", "-", "@")) and not _NEGATIVE_NUMBER.fullmatch(text)
    return is_sign or text.startswith(("\t", "\r"))
