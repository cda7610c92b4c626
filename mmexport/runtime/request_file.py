"""Reading a JSONL file of chat requests."""

import codecs
import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.json_reading import parse_json

LONGEST_LINE = 256 * 10**6


@dataclass(frozen=True)
class Line:
    file: Path
    number: int
    content: bytes  # trimmed, and empty if it is too long

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"

    def request(self) -> dict[str, Any]:
        """A bare list is the messages, and a line of OpenAI's batch format has a body."""
        if not self.content:
            raise MMExportError(
                f"it is over {LONGEST_LINE:,} bytes, which is the most: give media as paths"
            )
        try:
            fields = parse_json(self.content, "it")
        except MMExportError as error:
            raise MMExportError(f"{error}; each line must hold one whole request") from error
        if isinstance(fields, list):
            return {"messages": fields}
        if isinstance(fields, dict) and isinstance(body := fields.get("body"), dict):
            fields = body | {"custom_id": fields.get("custom_id")}
        if not isinstance(fields, dict) or "messages" not in fields:
            raise MMExportError('it has no messages, as in {"messages": [{"role": "user", ...}]}')
        return fields


def lines_of(file: Path) -> Iterator[Line]:
    """Those that are not blank."""
    with io.BufferedReader(io.FileIO(file), 1 << 20) as lines:
        if lines.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise MMExportError(f"{file} is UTF-16: save it as UTF-8")
        for number, content in enumerate(iter(partial(lines.readline, LONGEST_LINE + 1), b""), 1):
            if len(content) > LONGEST_LINE:
                yield Line(file, number, b"")
            elif trimmed := content.removeprefix(codecs.BOM_UTF8).strip():
                yield Line(file, number, trimmed)
            while len(content) > LONGEST_LINE and not content.endswith(b"\n"):
                content = lines.readline(LONGEST_LINE + 1)
