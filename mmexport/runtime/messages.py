"""Chat messages, as transformers and OpenAI write them, read into one form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.loading import load_image

Messages = Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_IMAGE_KEYS = ("image", "image_url", "url", "path")


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[str | Image.Image, ...]
    is_plain: bool = False  # its content was a string, which a template may treat differently


def single_question(prompt: str, images: Sequence[object], system: str | None = None) -> Messages:
    content = [{"type": "image", "image": load_image(image, "the image")} for image in images]
    question = {"role": "user", "content": [*content, {"type": "text", "text": prompt}]}
    return [question] if system is None else [{"role": "system", "content": system}, question]


def read_messages(messages: Messages) -> list[Turn]:
    if not isinstance(messages, list | tuple) or not messages:
        raise MMExportError(
            'messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]'
        )
    return [_read_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _read_turn(message: object, where: str) -> Turn:
    if not isinstance(message, Mapping):
        raise MMExportError(f"{where} must be a dict with a role and content")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise MMExportError(f"{where} has role {role!r}: use system, user or assistant")
    if isinstance(content, str):
        return Turn(_ROLES[role], (_read_text(content, where),), is_plain=True)
    if not isinstance(content, list | tuple) or not content:
        raise MMExportError(f"{where} needs content: a string or a non-empty list of parts")
    parts = (_read_part(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    return Turn(_ROLES[role], tuple(parts))


def _read_part(part: object, where: str) -> str | Image.Image:
    if not isinstance(part, Mapping):
        raise MMExportError(f'{where} must be a dict, such as {{"type": "text", "text": "Hello"}}')
    kind = part.get("type") or next((key for key in ("text", *_IMAGE_KEYS) if key in part), None)
    if kind == "text":
        return _read_text(part.get("text"), where)
    if kind not in _IMAGE_KEYS:
        raise MMExportError(f"{where} has type {kind!r}: this model takes text and images")
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    if source is None and isinstance(encoded := part.get("base64"), str):
        source = encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    if source is None:
        raise MMExportError(f'{where} holds no image: put it under "image" or "image_url"')
    return load_image(source, f"the image in {where}")


def _read_text(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise MMExportError(f'{where} needs a string under "text"')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MMExportError(f"{where} is not valid Unicode at character {error.start}") from error
    return text
