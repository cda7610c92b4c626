"""Reads chat messages, in transformers' or OpenAI's format, into turns with their media opened."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal

import numpy as np
from pydantic import ValidationError

from mmexport.runtime.bundle.preprocessing import KINDS, Kind
from mmexport.runtime.errors import MMExportError, first_problem
from mmexport.runtime.inputs.json_requests import listed, parse_object
from mmexport.runtime.media.io.audio import load_audio
from mmexport.runtime.media.io.embeddings import holds_embeddings, load_embeddings
from mmexport.runtime.media.io.image import UnreadImage, open_pages
from mmexport.runtime.media.io.page_ranges import PageRanges
from mmexport.runtime.media.io.pdf import FEWER_PAGES, MOST_PDF_PAGES, PdfPage
from mmexport.runtime.media.io.sources import MOST_PARTS, MOST_PIXELS, MOST_PIXELS_IN_ALL
from mmexport.runtime.media.io.video import FrameChoice, FrameList, load_video
from mmexport.runtime.media.processors.registry import Media

Messages = Sequence[Mapping[str, Any]]
# The folder that relative paths start from, by default the current one. INLINE allows no path.
Origin = Path | Literal["inline"] | None
INLINE: Final = "inline"

_Opened = str | Media | UnreadImage
# Other libraries' options. They would change the answer, so they are refused, not ignored.
_UNSUPPORTED = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("nframes", "num_frames", "min_frames", "sample_fps", "video_start", "video_end"),
)
_URL = re.compile("data:|file:/|https?://")
_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
_KINDS: dict[str, Kind] = {
    **{kind: kind for kind in KINDS},
    **{f"{kind}_url": kind for kind in KINDS},
    "input_audio": "audio",
    "url": "image",
    "path": "image",
}


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[str | Media, ...]
    is_plain: bool = False  # its content was a string, which a template may treat differently
    fields: Mapping[str, Any] = field(default_factory=dict)  # such as a name, for the template

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if not isinstance(part, str)]


def single_question(
    prompt: str | None, media: Sequence[Mapping[str, Any]], system: str | None = None
) -> Messages:
    text = [] if prompt is None else [{"type": "text", "text": prompt}]
    question = {"role": "user", "content": [*media, *text]}
    return [question] if system is None else [{"role": "system", "content": system}, question]


def read_messages(
    messages: Messages, origin: Origin = None, attached: Mapping[str, object] | None = None
) -> list[Turn]:
    """`attached` is parts, as for `read_parts`, to put at the start of the last user message."""
    if not isinstance(messages, list | tuple) or not messages:
        raise MMExportError(
            'messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]'
        )
    contents = (each.get("content") for each in messages if isinstance(each, Mapping))
    count = len(messages) + sum(len(each) for each in contents if isinstance(each, list | tuple))
    if count > MOST_PARTS:
        raise MMExportError(f"there are {count:,} messages and parts: the most is {MOST_PARTS:,}")
    reader = _PartReader(origin, len(messages))
    leading = reader.open(attached or {})
    turns = [_read_turn(each, f"messages[{index}]", reader) for index, each in enumerate(messages)]
    if leading:  # they belong to the question, also where the start of an answer follows it
        last = max((n for n, (role, *_) in enumerate(turns) if role == "user"), default=-1)
        turns[last] = turns[last][0], [*leading, *turns[last][1]], False
    reader.check_pixels()
    return [
        Turn(role, tuple(map(_decoded, parts)), is_plain, _other_fields(messages[index], index))
        for index, (role, parts, is_plain) in enumerate(turns)
    ]


def _other_fields(message: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Those that hold JSON values, since only plain data may reach a template."""
    fields = {}
    if _is_given(calls := message.get("tool_calls")):
        fields["tool_calls"] = _read_calls(calls, f"messages[{index}].tool_calls")
    for name, value in message.items():
        if name not in ("role", "content", "tool_calls") and value is not None:
            with suppress(TypeError, ValueError, RecursionError):
                read_text(json.dumps(value, ensure_ascii=False), f"a message's {name!s:.40}")
                fields[name] = value
    return fields


def _read_calls(calls: object, where: str) -> list[dict[str, Any]]:
    """Calls as templates take them, whose arguments are an object and not its text."""
    read = []
    for index, call in enumerate(listed(calls)):
        match call:
            case {"function": {"name": str(name), **function}, **others}:
                arguments = function.get("arguments") or {}
            case _:
                raise MMExportError(
                    f"{where}[{index}] needs a function, with its name and arguments"
                )
        try:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        except (TypeError, ValueError, RecursionError) as error:
            raise MMExportError(f"{where}[{index}] must hold JSON values: {error}") from error
        arguments = parse_object(text, f"{where}[{index}].function.arguments")
        function = {"name": read_text(name, where), "arguments": arguments}
        identity = read_text(str(others.get("id", "")), where)
        read.append({"id": identity, "type": "function", "function": function})
    return read


def read_parts(parts: Mapping[str, object], origin: Origin = None) -> list[str | Media]:
    """Reads content parts that belong to no message, each keyed by its name in errors."""
    reader = _PartReader(origin)
    opened = reader.open(parts)
    reader.check_pixels()
    return list(map(_decoded, opened))


class _PartReader:
    """Opens one request's parts, and holds them to its limits before any image is decoded."""

    def __init__(self, origin: Origin, messages: int = 0) -> None:
        self._origin, self._count, self._pixels = origin, messages, 0
        self._pdf_pages = 0

    def open(self, parts: Mapping[str, object]) -> list[_Opened]:
        opened = []
        for where, part in parts.items():
            for item in _open_part(part, where, self._origin):
                held = item.images if isinstance(item, FrameList) else [item]
                self._count += len(held)
                self._pixels += sum(each.pixels for each in held if isinstance(each, UnreadImage))
                if self._count > MOST_PARTS:
                    raise MMExportError(
                        f"with {where}, there are over {MOST_PARTS:,} messages, parts, pages and "
                        "frames, which is the most: send fewer"
                    )
                self._pdf_pages += isinstance(item, PdfPage)
                if self._pdf_pages > MOST_PDF_PAGES:
                    raise MMExportError(
                        f"with {where}, there are over {MOST_PDF_PAGES} pages of PDF, which is the "
                        f"most: {FEWER_PAGES}"
                    )
                opened.append(item)
        return opened

    def check_pixels(self) -> None:
        """The limit is lower for a server, which holds several requests' images at once."""
        most = MOST_PIXELS if self._origin == INLINE else MOST_PIXELS_IN_ALL
        if self._pixels > most:
            raise MMExportError(
                f"the images have {self._pixels:,} pixels in all, and the most is {most:,}: scale "
                "them down, or send fewer"
            )


def _decoded(part: _Opened) -> str | Media:
    return part.read() if isinstance(part, UnreadImage) else part


def _read_turn(message: object, where: str, reader: _PartReader) -> tuple[str, list[_Opened], bool]:
    if not isinstance(message, Mapping):
        raise MMExportError(f"{where} must be a dict with a role and content")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise MMExportError(f"{where} has role {role!r}: use system, user, assistant or tool")
    if _is_given(message.get("function_call")):
        raise MMExportError(f"{where} has a function_call, which is outdated: use tool_calls")
    if _is_given(message.get("tool_calls")):
        if role != "assistant":
            raise MMExportError(f"{where} has tool_calls, which only the assistant makes")
        content = content or ""
    for kind in KINDS if role != "assistant" else ():  # OpenAI's answers may have an audio id
        if _is_given(message.get(kind)) or _is_given(message.get(f"{kind}s")):
            raise MMExportError(
                f'{where} has its {kind} beside "content": put it inside, as in "content": '
                f'[{{"{kind}": ...}}, {{"text": ...}}]'
            )
    if isinstance(content, str):
        return _ROLES[role], [read_text(content, where)], True
    if not isinstance(content, list | tuple) or not content:
        raise MMExportError(f"{where} needs content: a string or a non-empty list of parts")
    parts = {f"{where}.content[{index}]": part for index, part in enumerate(content)}
    return _ROLES[role], reader.open(parts), False


def _open_part(part: object, where: str, origin: Origin) -> Iterable[_Opened]:
    """Opens a content part. Saved embeddings, a PDF and a TIFF can give more than one item."""
    if not isinstance(part, Mapping):
        raise MMExportError(f'{where} must be a dict, such as {{"type": "text", "text": "Hello"}}')
    if part.get("type") == "file":
        part = _file_as_image(part, where)
    given = [key for key in ("text", *_KINDS) if _is_given(part.get(key))]
    if "text" in given and len(given) > 1:
        raise MMExportError(f"{where} has both text and {given[1]}: give each a part of its own")
    name = part.get("type") or next((k for k in (*given, "text", *_KINDS) if k in part), None)
    if name == "text":
        return [read_text(part.get("text"), where)]
    if not isinstance(name, str) or name not in _KINDS:
        raise MMExportError(
            f"{where} has type {name!r}: use text, image, video or audio, or file for a PDF"
        )
    kind = _KINDS[name]
    inner = part.get(f"{kind}_url", part.get(f"input_{kind}"))
    if isinstance(inner, Mapping):  # some clients put options there
        part = {key: value for key, value in inner.items() if key != "url"} | dict(part)
    if option := next((key for key in _UNSUPPORTED if part.get(key) is not None), None):
        raise MMExportError(
            f"{where} has {option}, which is not supported: use fps, max_frames or build's "
            "--max-image-tokens, or else resize or cut the media first"
        )
    source = _resolved(_source_in(part, kind, where), origin, where)
    if holds_embeddings(source):
        if part.get("fps") or part.get("max_frames"):
            raise MMExportError("fps and max_frames cannot change a video that is already encoded")
        if part.get("pages") is not None:
            raise MMExportError("pages cannot choose among images that are already encoded")
        return load_embeddings(source, kind, where)
    if not isinstance(asked := part.get("allow_partial"), bool | None):
        raise MMExportError(f"{where} has allow_partial {asked!r:.80}: use true or false")
    allow_partial = bool(asked)
    if kind == "image":
        pages = PageRanges.parse(part.get("pages"), f"{where}.pages")
        return open_pages(source, where, pages, allow_partial)
    if kind == "audio":
        return [load_audio(source, where, part.get("sampling_rate"), allow_partial)]
    try:
        choice = FrameChoice(fps=part.get("fps"), max_frames=part.get("max_frames"))
    except ValidationError as error:
        raise MMExportError(f"in {where}, {first_problem(error)}") from error
    return [load_video(source, where, choice, allow_partial)]


def _file_as_image(part: Mapping[str, Any], where: str) -> dict[str, Any]:
    """OpenAI's `file` part, which holds a PDF or an image, as an image part."""
    file = part.get("file")
    fields = {**file, **part} if isinstance(file, Mapping) else {**part, "image": file}
    if fields.get("file_id"):
        raise MMExportError(f"{where} has a file_id, and no files are kept here: send file_data")
    source = {"image": fields.get("image"), "base64": fields.get("file_data")}
    if all(each is None for each in source.values()):
        raise MMExportError(
            f'{where} holds no file: put its base64 in "file": {{"file_data": ...}}'
        )
    options = {name: fields.get(name) for name in ("pages", "allow_partial")}
    return {"type": "image", **source, **options}


def _is_given(value: object) -> bool:
    """Whether a field has content. Datasets give all records the same keys, some left empty."""
    if isinstance(value, Mapping):
        return any(each is not None and _is_filled(each) for each in value.values())
    return value is not None and _is_filled(value)


def _is_filled(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 0
    return bool(value) if isinstance(value, str | list | tuple) else True


def _resolved(source: object, origin: Origin, where: str) -> object:
    if origin is None:
        return source
    if isinstance(source, list):  # a video's frames
        return [
            _resolved(each if not isinstance(each, list) else None, origin, where)
            for each in source
        ]
    if isinstance(origin, Path):
        return origin / source if isinstance(source, str) and not _URL.match(source) else source
    if isinstance(source, bytes) or (isinstance(source, str) and source.startswith("data:")):
        return source
    raise MMExportError(
        f"{where} must hold its media, as in data:image/png;base64,...: this server reads no "
        "files and fetches no URLs"
    )


def _source_in(part: Mapping[str, Any], kind: Kind, where: str) -> object:
    keys = (kind, f"{kind}_url", f"input_{kind}", "url", "path")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    encoded = part.get("base64")
    if isinstance(source, Mapping) and not holds_embeddings(source):
        encoded, source = source.get("data"), source.get("url")
    if source is None and isinstance(encoded, str):
        source = encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    if source is None:
        raise MMExportError(f'{where} holds no {kind}: put it under "{kind}" or "{kind}_url"')
    return source


def read_text(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise MMExportError(f'{where} needs a string under "text"')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MMExportError(f"{where} is not valid Unicode at character {error.start}") from error
    return text
