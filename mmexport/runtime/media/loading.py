"""Decoding an image, in any form that a message may hold it, to upright RGB."""

import base64
import io
import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mmexport.runtime.errors import MMExportError

_FROM_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(source: object, label: str) -> Image.Image:
    """`label` names the image in an error when it has no path."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source[:5] != "data:"):
        label = f"image {os.fspath(source):.300}"
    try:
        image = _open(source)
        image.load()
        if 0 in image.size:
            raise ValueError("it has no pixels")
        return _upright(_as_rgb(image), image.getexif().get(ExifTags.Base.Orientation))
    except UnidentifiedImageError as error:
        raise MMExportError(f"cannot read {label}: it is not in a known image format") from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        reason = getattr(error, "strerror", None) or str(error) or "it is closed or damaged"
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
        if source.startswith("file:/"):
            source = url2pathname(urlsplit(source).path)
    if isinstance(source, str | os.PathLike):
        return Path(source).read_bytes()
    raise ValueError(f"got {type(source).__name__}, not a path, bytes, PIL image or array")


def _upright(image: Image.Image, orientation: object) -> Image.Image:
    """Not `ImageOps.exif_transpose`, which rewrites every tag and fails on a malformed one."""
    if not isinstance(orientation, int) or orientation not in _FROM_ORIENTATION:
        return image
    # From bare pixels, so that loading the result again does not turn it twice.
    return Image.fromarray(np.asarray(image)).transpose(_FROM_ORIENTATION[orientation])


def _as_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion would clip these at 255.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range; convert it to 8 or 16 bits")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
