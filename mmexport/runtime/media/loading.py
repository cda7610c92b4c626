"""Decoding an image, in any form that a message may hold it, to upright RGB."""

import base64
import io
import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mmexport.runtime.errors import MMExportError


def load_image(source: object, label: str) -> Image.Image:
    """`label` names the image in an error when it has no path."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source[:5] != "data:"):
        label = f"image {os.fspath(source):.300}"
    try:
        image = _open(source)
        if 0 in image.size:
            raise ValueError("it has no pixels")
        return _as_rgb(ImageOps.exif_transpose(image))
    except UnidentifiedImageError as error:
        raise MMExportError(f"cannot read {label}: it is not in a known image format") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise MMExportError(f"cannot read {label}: {reason}") from error


def _open(source: object) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3:
            raise ValueError(
                f"the array is {source.dtype} {source.shape}, not uint8 (height, width, 3)"
            )
        return Image.fromarray(source)
    return Image.open(io.BytesIO(_encoded_bytes(source)))


def _encoded_bytes(source: object) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str):
        if source.startswith("data:"):
            return base64.b64decode(source.partition(",")[2])
        if source.startswith(("http://", "https://")):
            raise ValueError("mmexport fetches no URLs; download it and pass its path or bytes")
        if source.startswith("file://"):
            source = url2pathname(urlsplit(source).path)
    if isinstance(source, str | os.PathLike):
        return Path(source).read_bytes()
    raise ValueError(f"got {type(source).__name__}, not a path, bytes, PIL image or array")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip at 255
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
