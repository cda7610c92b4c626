"""Lists a PDF's pages, and renders one at a time with PDFium, as a viewer shows it."""

import ctypes
import hashlib
import math
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from PIL import Image

from mmexport.runtime.disk_cache import digest_of_input
from mmexport.runtime.media.io.containers import read_at, size_of
from mmexport.runtime.media.io.page_ranges import PageRanges
from mmexport.runtime.media.io.sources import (
    MOST_PARTS,
    MOST_PIXELS,
    MediaSource,
    file_of,
    unreadable,
)
from mmexport.runtime.media.io.truncation import cut_short
from mmexport.runtime.utils import stamp_of

POINTS_PER_INCH = 72
LONGEST_EDGE = 16_384  # pixels of a rendered page, however thin it is
MOST_RENDER_SECONDS = 60  # of CPU time for one page, while other requests' pages wait
MOST_PDF_PAGES = 500  # in one request
FEWER_PAGES = (
    'choose fewer pages, with --pages or "pages" in the content part. `mmexport batch` can ask '
    "about each page alone"
)

# Viewers accept some text before the header, such as a web server leaves.
_HEADER = re.compile(rb"%PDF-|[\s -\xff]*%PDF-\d\.\d *[\r\n]")
_OBJECT = re.compile(rb"\d \d+ obj")
_HEAD_BYTES, _TAIL_BYTES = 1024, 1 << 20
_WHITE = 0xFFFFFFFF
_LOCK = threading.Lock()  # PDFium is not thread-safe, even between documents


def is_pdf(source: MediaSource) -> bool:
    with file_of(source) as file:
        return bool(_HEADER.match(file.read(_HEAD_BYTES)))


class PdfFile:
    """A PDF that is opened anew for each page, since PDFium keeps all that it has parsed."""

    def __init__(self, source: MediaSource) -> None:
        self._source = source
        self._stamp = self._stamp_now()

    @cached_property
    def digest(self) -> bytes:
        if isinstance(self._source, bytes):
            return hashlib.sha256(self._source).digest()
        return bytes.fromhex(digest_of_input(self._source))

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, Any]]:
        """Yields PDFium's functions and the document, to one thread at a time."""
        with _LOCK:
            # The plain functions leave no finalizer, which could call PDFium without the lock.
            from pypdfium2 import raw as pdfium

            if isinstance(source := self._source, bytes):
                document = pdfium.FPDF_LoadMemDocument64(source, len(source), None)
            elif self._stamp_now() != self._stamp:
                raise ValueError("it changed while it was being read: try again")
            else:
                document = pdfium.FPDF_LoadDocument(os.fsencode(source), None)
            if not document:
                raise ValueError(self._refusal(pdfium))
            try:
                yield pdfium, document
            finally:
                pdfium.FPDF_CloseDocument(document)

    def held_if_cut(self) -> str | None:
        """How much there is of a file whose end is missing. PDFium may draw that part as blank."""
        with file_of(self._source) as file:
            size = size_of(file)
            _, marker, rest = read_at(file, size - _TAIL_BYTES, _TAIL_BYTES).rpartition(b"%%EOF")
        # A file that was saved for the web, or signed, has further markers before its last.
        return None if marker and not _OBJECT.search(rest) else f"{size:,} bytes"

    def _stamp_now(self) -> tuple[int, ...] | None:
        return None if isinstance(self._source, bytes) else stamp_of(self._source)

    def _refusal(self, pdfium: Any) -> str:
        code = pdfium.FPDF_GetLastError()
        if code == pdfium.FPDF_ERR_PASSWORD:
            return "it is locked with a password: save a copy without one, as qpdf --decrypt does"
        if code == pdfium.FPDF_ERR_SECURITY:
            return "it is locked with a certificate or DRM: print it to a new PDF from its viewer"
        if held := self.held_if_cut():
            return f"it is cut short: it holds {held}, too few to open it"
        return "it is a damaged PDF: export or download it again"


@dataclass(frozen=True)
class PdfPage:
    """A page that is not rendered yet, so that limits apply first and only one is in memory."""

    file: PdfFile
    number: int  # from 1
    label: str
    points: tuple[float, float]  # width and height, after its crop box and rotation
    scale: float = 1  # pixels for each point

    @property
    def size(self) -> tuple[int, int]:
        width, height = (max(round(side * self.scale), 1) for side in self.points)
        return width, height

    def scaled(self, scale: float) -> "PdfPage":
        return replace(self, scale=min(scale, LONGEST_EDGE / max(self.points)))

    def content(self) -> Iterator[bytes]:
        """Yields bytes that identify its pixels, for a cache key."""
        try:
            yield self.file.digest
        except OSError as error:
            raise unreadable(self.label, error) from error
        yield repr((self.number, self.size)).encode()

    def read(self) -> Image.Image:
        try:
            with self.file.opened() as (pdfium, document):
                return _render(pdfium, document, self.number - 1, self.size)
        except (MemoryError, OSError, ValueError) as error:
            raise unreadable(self.label, error) from error


def pdf_pages(
    source: MediaSource, label: str, wanted: PageRanges, allow_partial: bool
) -> list[PdfPage]:
    """Raises OSError or ValueError, to which the caller adds what it was reading."""
    file, pages = PdfFile(source), []
    with file.opened() as (pdfium, document):
        if not allow_partial and (held := file.held_if_cut()):
            raise cut_short(f"{held}, without a PDF's end marker")
        if pdfium.FPDF_GetFormType(document) == pdfium.FORMTYPE_XFA_FULL:
            raise ValueError(
                "it is a dynamic XFA form, whose pages only say to use Adobe Reader: print it to a "
                "new PDF from there"
            )
        if (count := pdfium.FPDF_GetPageCount(document)) > MOST_PARTS:
            raise ValueError(f"it has {count:,} pages, and the most is {MOST_PARTS:,}: split it")
        for number in wanted.among(count):
            size = pdfium.FS_SIZEF()
            is_found = pdfium.FPDF_GetPageSizeByIndexF(document, number - 1, size)
            points = size.width, size.height
            if not is_found or not all(0 < side < math.inf for side in points):
                raise ValueError(f"its page {number} is missing or has no size: choose other pages")
            pages.append(PdfPage(file, number, f"page {number} of {label}", points))
    return pages


def _render(pdfium: Any, document: Any, index: int, size: tuple[int, int]) -> Image.Image:
    with ExitStack() as stack:
        # Without a form environment, filled-in fields are not drawn. No script is run.
        form_settings = pdfium.FPDF_FORMFILLINFO(version=2)
        form = pdfium.FPDFDOC_InitFormFillEnvironment(document, form_settings)
        stack.callback(pdfium.FPDFDOC_ExitFormFillEnvironment, form)
        if not (page := pdfium.FPDF_LoadPage(document, index)):
            raise ValueError("it is damaged: export or download the PDF again")
        stack.callback(pdfium.FPDF_ClosePage, page)
        pdfium.FORM_OnAfterLoadPage(page, form)
        stack.callback(pdfium.FORM_OnBeforeClosePage, page, form)
        count = pdfium.FPDFPage_CountObjects(page)
        _check_images(pdfium, (pdfium.FPDFPage_GetObject(page, n) for n in range(count)))

        pixels = (ctypes.c_ubyte * (4 * math.prod(size)))()
        bitmap = pdfium.FPDFBitmap_CreateEx(*size, pdfium.FPDFBitmap_BGRx, pixels, 4 * size[0])
        stack.callback(pdfium.FPDFBitmap_Destroy, bitmap)
        pdfium.FPDFBitmap_FillRect(bitmap, 0, 0, *size, _WHITE)
        view = bitmap, page, 0, 0, *size, 0, pdfium.FPDF_ANNOT
        _draw_in_time(pdfium, page, view)
        pdfium.FPDF_FFLDraw(form, *view)
    return Image.frombytes("RGB", size, memoryview(pixels), "raw", "BGRX")


def _check_images(pdfium: Any, objects: Iterator[Any]) -> None:
    """Holds the pictures inside a page to the limit for an image, before any is decoded."""
    for each in objects:
        kind = pdfium.FPDFPageObj_GetType(each)
        if kind == pdfium.FPDF_PAGEOBJ_FORM:  # a group of further objects
            count = pdfium.FPDFFormObj_CountObjects(each)
            _check_images(pdfium, (pdfium.FPDFFormObj_GetObject(each, n) for n in range(count)))
        elif kind == pdfium.FPDF_PAGEOBJ_IMAGE:
            width, height = ctypes.c_uint(), ctypes.c_uint()
            pdfium.FPDFImageObj_GetImagePixelSize(each, width, height)
            if width.value * height.value > MOST_PIXELS:
                raise ValueError(
                    f"it holds a picture of {width.value:,} x {height.value:,} pixels, and the "
                    f"most is {MOST_PIXELS:,}: scan it at a lower resolution"
                )


def _draw_in_time(pdfium: Any, page: Any, view: tuple[Any, ...]) -> None:
    deadline = time.thread_time() + MOST_RENDER_SECONDS
    pause = pdfium.IFSDK_PAUSE(version=1)
    pause.NeedToPauseNow = type(pause.NeedToPauseNow)(lambda _: time.thread_time() >= deadline)
    status = pdfium.FPDF_RenderPageBitmap_Start(*view, pause)
    pdfium.FPDF_RenderPage_Close(page)
    if status == pdfium.FPDF_RENDER_TOBECONTINUED:
        raise ValueError(
            f"drawing it takes over {MOST_RENDER_SECONDS} s, which is the most: export it as an "
            "image"
        )
    if status != pdfium.FPDF_RENDER_DONE:
        raise ValueError("it is damaged: export or download the PDF again")
