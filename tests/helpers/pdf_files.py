"""PDFs whose pixels are known, written by ReportLab and changed by pikepdf, not by PDFium."""

import io

import numpy as np
import pikepdf
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

PAGE = (144, 192)  # the tiny SmolVLM renders a page of this many points to as many pixels


def sheet(number, size=PAGE):
    """Blocks of colour that differ for each number."""
    colours = np.random.default_rng(number).integers(0, 256, (4, 3, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def drawn(draw, size=PAGE):
    canvas = Canvas(buffer := io.BytesIO(), size, invariant=True)
    draw(canvas)
    canvas.save()
    return buffer.getvalue()


def scanned(*images):
    """Each image fills a page, without loss, at one pixel for each point."""

    def draw(canvas):
        for image in images:
            canvas.setPageSize(image.size)
            canvas.drawImage(ImageReader(image), 0, 0, *image.size)
            canvas.showPage()

    return drawn(draw)


def pdf_of(*numbers):
    return scanned(*map(sheet, numbers))


def edited(content, change=lambda pdf: None, **saving):
    with pikepdf.open(io.BytesIO(content)) as pdf:
        change(pdf)
        pdf.save(buffer := io.BytesIO(), **saving)
    return buffer.getvalue()


def locked(content, password="secret"):
    return edited(content, encryption=pikepdf.Encryption(user=password, owner="owner"))
