"""Decodes an image, in any form that a message may hold, to upright RGB with square pixels."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, TypeGuard

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from mmexport.runtime.errors import MMExportError, install_hint
from mmexport.runtime.media.io import tiff
from mmexport.runtime.media.io.color import HDR, in_srgb, tone_mapped
from mmexport.runtime.media.io.containers import bytes_held, ends_blank, is_short, size_of
from mmexport.runtime.media.io.image_metadata import (
    EditedFile,
    color_codes,
    exif_of,
    pixel_aspect,
    spare_metadata,
    without_heif_exif,
)
from mmexport.runtime.media.io.page_ranges import PageRanges
from mmexport.runtime.media.io.pdf import PdfPage, is_pdf, pdf_pages
from mmexport.runtime.media.io.sources import (
    MOST_PARTS,
    MOST_PIXELS,
    MediaSource,
    file_of,
    label_of,
    locate,
    unreadable,
)
from mmexport.runtime.media.io.truncation import cut_short
from mmexport.runtime.utils import Array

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
# Pixels nearer to square than this differ only by rounding. Past the other, the metadata is wrong.
_LEAST_STRETCH, _MOST_STRETCH = 1.01, 8
_JPEG_END = b"\xff\xd9"
_STATE_SIZE = ("AVIF", "HEIF", "WEBP")
_RAN_OUT = re.compile("truncated|not enough image data", re.IGNORECASE)  # in Pillow's words

Picture = Image.Image | PdfPage  # what an image processor takes


@dataclass
class UnreadImage:
    """An image whose header has been read, so that its size can be checked before decoding."""

    source: Image.Image | Array | MediaSource
    label: str
    allow_partial: bool = False
    page: tiff.Page | None = None
    number: int = 1  # of the page

    def __post_init__(self) -> None:
        with _named_in_errors(self.label):
            if isinstance(self.source, np.ndarray):
                height, width = self.source.shape[:2]
            else:
                with self._opened() as (image, _):
                    width, height = square_size(image.size, pixel_aspect(image))
            self.pixels = width * height
            if not self.pixels:
                raise ValueError("it has no pixels")
            if self.pixels > MOST_PIXELS:
                raise Image.DecompressionBombError

    def read(self) -> Image.Image:
        with _named_in_errors(self.label), self._opened() as (image, file):
            aspect = pixel_aspect(image)
            self._load(image, file)
            shown = _as_rgb(image, *color_codes(image, file))
            return _upright(squared(shown, aspect), exif_of(image).get(ExifTags.Base.Orientation))

    def _load(self, image: Any, file: IO[bytes] | None) -> None:
        if file is None:
            image.load()
            return
        is_cut = _is_cut_unnoticed(image, file)
        try:
            image.load()
        except (EOFError, OSError, RuntimeError, SyntaxError, ValueError) as error:
            if not (_RAN_OUT.search(str(error)) or is_short(file) or ends_blank(file)):
                raise
            is_cut, image.tile = True, []  # which leaves the rows that were decoded
            if image.format in _STATE_SIZE or not (box := image.im.getbbox()):
                raise ValueError(_too_little(file)) from error
            if not self.allow_partial and box[3] < image.height:
                rows = f"about {box[3]:,} of its {image.height:,} rows"
                raise cut_short(f"{rows}, in {bytes_held(file)}") from error
        if is_cut and not self.allow_partial:
            raise cut_short(f"{bytes_held(file)}, which stop inside the picture")

    @contextmanager
    def _opened(self) -> Iterator[tuple[Image.Image, IO[bytes] | None]]:
        if isinstance(source := self.source, np.ndarray):
            yield Image.fromarray(source), None
        elif isinstance(source, Image.Image):
            yield _unless_postscript(source), None
        else:
            with file_of(source) as file:
                yield _unless_postscript(self._open(file)), file

    def _open(self, file: IO[bytes]) -> Image.Image:
        if _HEIC_BRANDS.match(file.read(32)):
            _add_heic_reader()
        edited: Any = file
        if self.page:
            edited = tiff.PageFile(file, self.page)
        elif edits := spare_metadata(file) or self._ending(file):
            edited = EditedFile(file, {**edits, **self._ending(file)})
        try:
            return Image.open(edited)
        except (OSError, RuntimeError, ValueError) as error:
            if _RAN_OUT.search(str(error)) or is_short(file):
                raise ValueError(_too_little(file)) from error
            if not (edits := without_heif_exif(file)):
                raise
            edited = EditedFile(file, edits)
            return Image.open(edited)

    def _ending(self, file: IO[bytes]) -> dict[tuple[int, int], bytes]:
        """An edit that closes a partial JPEG. Without it, a progressive one gives no rows."""
        file.seek(0)
        is_open = self.allow_partial and file.read(2) == b"\xff\xd8"
        return {(size_of(file),) * 2: _JPEG_END} if is_open else {}


def open_images(source: object, where: str, allow_partial: bool = False) -> Iterator[UnreadImage]:
    """Yields an image, or each page of a TIFF."""
    label = label_of(source, "image", where)
    with _named_in_errors(label):
        if _is_pdf(located := _located(source)):
            raise ValueError("it is a PDF, whose pages cannot be frames: give it as an image")
    yield from _images_in(located, label, PageRanges(), allow_partial)


def open_pages(
    source: object, where: str, wanted: PageRanges, allow_partial: bool
) -> Iterable[UnreadImage | PdfPage]:
    """The chosen pages of a PDF or a TIFF. Any other image is page 1."""
    if isinstance(source, UnreadImage | PdfPage):
        return [source]
    label = label_of(source, "image", where)
    with _named_in_errors(label):
        located = _located(source)
        if not _is_pdf(located):
            return _images_in(located, label, wanted, allow_partial)
    with _named_in_errors(label := label_of(source, "PDF", where)):
        return pdf_pages(located, label, wanted, allow_partial)


def _is_pdf(located: object) -> TypeGuard[MediaSource]:
    return isinstance(located, MediaSource) and is_pdf(located)


def _images_in(
    located: Image.Image | Array | MediaSource, label: str, wanted: PageRanges, allow_partial: bool
) -> Iterator[UnreadImage]:
    with _named_in_errors(label):
        pages = _pages(located, allow_partial) if isinstance(located, MediaSource) else []
        numbers = wanted.among(len(pages) or 1)
    for number in numbers:
        name = f"page {number} of {label}" if len(pages) > 1 else label
        page = pages[number - 1] if pages else None
        yield UnreadImage(located, name, allow_partial, page, number)


def load_image(source: object, where: str) -> Image.Image:
    """Decodes an image that has one page."""
    (image,) = open_images(source, where)
    return image.read()


def _pages(source: MediaSource, allow_partial: bool) -> list[tiff.Page]:
    with file_of(source) as file:
        found = list(islice(tiff.directories(file), MOST_PARTS + 1)) if tiff.is_tiff(file) else []
        if len(found) > MOST_PARTS:
            raise ValueError(f"it has over {MOST_PARTS:,} pages, which is the most: split it")
        pages = [page for page in found if not page.is_extra] or found[:1]
        whole = [page for page in pages if page.is_whole]
        if pages and not whole:
            if pages[0].edits:  # its rows may be there, in part or despite a wrong byte count
                whole = pages[:1]
            else:
                raise ValueError(_too_little(file))
        if len(whole) < len(pages) and not allow_partial:
            count = sum(page.is_whole for page in pages)
            amount = f"{count} whole pages of at least {len(pages)}, in {bytes_held(file)}"
            raise cut_short(amount.replace("pages", "page") if count == 1 else amount)
    return whole


def _too_little(file: IO[bytes]) -> str:
    return f"it is cut short: it holds {bytes_held(file)}, too few to show any of it"


def _is_cut_unnoticed(image: Any, file: IO[bytes]) -> bool:
    """Whether an image, whose header has just been read, is cut where Pillow may not say so."""
    scan = image.fp.tell()
    # Decoders take zeros for data, and any library in the process may have told Pillow to be quiet.
    is_in_doubt = ImageFile.LOAD_TRUNCATED_IMAGES or ends_blank(file)
    if image.format not in ("JPEG", "MPO"):
        return (is_in_doubt or image.format in _STATE_SIZE) and is_short(file)
    return is_in_doubt and _lacks_end_marker(image.fp, scan)


def _lacks_end_marker(jpeg: IO[bytes], scan: int) -> bool:
    jpeg.seek(scan)
    last = b""
    while block := jpeg.read(1 << 20):
        if _JPEG_END in last + block:
            return False
        last = block[-1:]
    return True


@contextmanager
def _named_in_errors(label: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        reason = "it is not in a known image format, nor a PDF"
        raise MMExportError(f"cannot read {label}: {reason}") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        most = min(2 * (Image.MAX_IMAGE_PIXELS or MOST_PIXELS), MOST_PIXELS)
        reason = f"it has over {most:,} pixels, which is the most: scale it down"
        raise MMExportError(f"cannot read {label}: {reason}") from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        raise unreadable(label, error) from error


def _located(source: object) -> Image.Image | Array | MediaSource:
    if isinstance(source, Image.Image):
        return source
    if not isinstance(source, np.ndarray):
        return locate(source, "PIL image or array")
    array = source[:, :, 0] if source.shape[2:] == (1,) else source
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(
            f"the array is {source.dtype} {source.shape}, not uint8 (height, width, 3) for RGB, "
            "(height, width, 4) for RGBA or (height, width) for grey"
        )
    return array


def _add_heic_reader() -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise ValueError(f"it is HEIC: convert it to JPEG, or {install_hint('heic')}") from error
    pillow_heif.register_heif_opener()


def _unless_postscript(image: Image.Image) -> Image.Image:
    if image.format == "EPS":  # Pillow would run Ghostscript on it
        raise ValueError("it is PostScript, which is a program: convert it to PNG")
    return image


def square_size(size: tuple[int, int], aspect: float) -> tuple[int, int]:
    """The size at which pixels `aspect` times as wide as high are square. Neither edge shrinks."""
    if _LEAST_STRETCH < aspect <= _MOST_STRETCH:
        return round(size[0] * aspect), size[1]
    if 1 / _MOST_STRETCH <= aspect < 1 / _LEAST_STRETCH:
        return size[0], round(size[1] / aspect)
    return size


def squared(image: Image.Image, aspect: float) -> Image.Image:
    size = square_size(image.size, aspect)
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)


def _upright(image: Image.Image, orientation: object) -> Image.Image:
    """Applies an EXIF orientation.

    `ImageOps.exif_transpose` is avoided: it rewrites every tag and fails on a malformed one.
    """
    if not isinstance(orientation, int) or orientation not in _FROM_ORIENTATION:
        return image
    upright = image.transpose(_FROM_ORIENTATION[orientation])
    upright.info = {}  # or loading the result again would rotate it twice
    return upright


def _as_rgb(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """An image as 8-bit RGB in the normal range, on white."""
    # Pillow's own conversion would clip 16-bit values at 255.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        deep = np.asarray(image)
        levels = (deep / 257).round().astype(np.uint8)
        if exif_of(image).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            levels = 255 - levels
        levels[deep == image.info.get("transparency", -1)] = 255
        profile, image = image.info.get("icc_profile"), Image.fromarray(levels)
        image.info["icc_profile"] = profile
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range; convert it to 8 or 16 bits")
    if transfer not in HDR:
        image = in_srgb(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        shown = tone_mapped(image.convert("RGBA"), primaries, transfer)
        return Image.alpha_composite(white, shown).convert("RGB")
    return tone_mapped(image if image.mode == "RGB" else image.convert("RGB"), primaries, transfer)


def rendered(picture: Picture) -> Image.Image:
    return picture.read() if isinstance(picture, PdfPage) else picture


def pixels_of(image: Picture) -> Iterator[bytes]:
    """Yields an image's size and then its pixels, strip by strip, for hashing."""
    if isinstance(image, PdfPage):
        yield from image.content()
        return
    yield repr(image.size).encode()
    for top in range(0, image.height, _HASHED_ROWS):
        yield image.crop((0, top, image.width, min(top + _HASHED_ROWS, image.height))).tobytes()
