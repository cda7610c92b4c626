"""Decodes an image, in any form that a message may hold, to upright RGB."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mmexport.runtime.errors import MMExportError, install_hint
from mmexport.runtime.media.io.sources import (
    MOST_PIXELS,
    MediaSource,
    file_of,
    label_of,
    locate,
    unreadable,
)

_HEIC_BRANDS = re.compile(b"....ftyp(....){0,5}(hei[cxms]|hevc)", re.DOTALL)
_WHITE_IS_ZERO = 0  # TIFF's inverted greyscale, which Pillow honours only up to 8 bits
_FROM_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HASHED_ROWS = 256


class UnreadImage:
    """An image whose header has been read, so that its size can be checked before decoding."""

    def __init__(self, source: object, where: str) -> None:
        self._label = label_of(source, "image", where)
        with self._named_in_errors():
            self._source = _located(source)
            with self._opened() as image:
                self.pixels = image.width * image.height

    def read(self) -> Image.Image:
        with self._named_in_errors(), self._opened() as image:
            image.load()
            return _upright(_as_rgb(image), image.getexif().get(ExifTags.Base.Orientation))

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        if isinstance(source := self._source, Image.Image):
            yield _checked(source)
            return
        with file_of(source) as file:
            if _HEIC_BRANDS.match(file.read(32)):
                _add_heic_reader()
            yield _checked(Image.open(file))

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UnidentifiedImageError as error:
            raise MMExportError(
                f"cannot read {self._label}: it is not in a known image format"
            ) from error
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            most = min(2 * (Image.MAX_IMAGE_PIXELS or 0), MOST_PIXELS)
            reason = f"it has over {most:,} pixels, which is the most: scale it down"
            raise MMExportError(f"cannot read {self._label}: {reason}") from error
        except Exception as error:  # Pillow's decoders raise many types for a damaged file
            raise unreadable(self._label, error) from error


def load_image(source: object, where: str) -> Image.Image:
    return UnreadImage(source, where).read()


def _located(source: object) -> Image.Image | MediaSource:
    if isinstance(source, Image.Image):
        return source
    if not isinstance(source, np.ndarray):
        return locate(source, "PIL image or array")
    if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3:
        raise ValueError(
            f"the array is {source.dtype} {source.shape}, not uint8 (height, width, 3)"
        )
    return Image.fromarray(source)


def _add_heic_reader() -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise ValueError(f"it is HEIC: convert it to JPEG, or {install_hint('heic')}") from error
    pillow_heif.register_heif_opener()


def _checked(image: Image.Image) -> Image.Image:
    if image.format == "EPS":  # Pillow would run Ghostscript on it
        raise ValueError("it is PostScript, which is a program: convert it to PNG")
    if 0 in image.size:
        raise ValueError("it has no pixels")
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    return image


def _upright(image: Image.Image, orientation: object) -> Image.Image:
    """Applies an EXIF orientation.

    `ImageOps.exif_transpose` is avoided: it rewrites every tag and fails on a malformed one.
    """
    if not isinstance(orientation, int) or orientation not in _FROM_ORIENTATION:
        return image
    upright = image.transpose(_FROM_ORIENTATION[orientation])
    upright.info = {}  # or loading the result again would rotate it twice
    return upright


def _as_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion would clip 16-bit values at 255.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        deep = np.asarray(image)
        levels = (deep / 257).round().astype(np.uint8)
        if image.getexif().get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            levels = 255 - levels
        levels[deep == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(levels)
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range; convert it to 8 or 16 bits")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def pixels_of(image: Image.Image) -> Iterator[bytes]:
    """Yields an image's size and then its pixels, strip by strip, for hashing."""
    yield repr(image.size).encode()
    for top in range(0, image.height, _HASHED_ROWS):
        yield image.crop((0, top, image.width, min(top + _HASHED_ROWS, image.height))).tobytes()
