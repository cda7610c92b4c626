"""The peak memory of `mmexport batch` on scanned PDFs of 50 and of 500 pages.

The model is tiny, so that the pages' memory is not hidden by its own, but it takes each page at
granite-docling's size: 2,048 pixels high, in tiles of 512.
"""

import argparse
import io

import numpy as np
from PIL import Image
from reportlab.lib.pagesizes import A4
from reportlab.lib.utils import ImageReader

from benchmarks.commands import mmexport, scratch_folder
from tests.helpers import checkpoints
from tests.helpers.media_files import saved
from tests.helpers.pdf_files import drawn

SCAN = (1754, 1240)  # A4 at 150 dpi


def scans(count):
    """Each page is a JPEG of its own, of paper with grain, under some text."""
    grain = np.random.default_rng(0).integers(235, 256, SCAN, np.uint8)

    def draw(canvas):
        for number in range(count):
            jpeg = saved(Image.fromarray(np.roll(grain, number)), "JPEG", quality=60)
            canvas.drawImage(ImageReader(io.BytesIO(jpeg)), 0, 0, *A4)
            for line in range(50):
                canvas.drawString(60, 60 + 14 * line, f"Page {number}, line {line}. " * 4)
            canvas.showPage()

    return drawn(draw, A4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--scratch", help="where to put the files meanwhile")
    arguments = parser.parse_args()
    with scratch_folder(arguments.scratch) as scratch:
        vision, bundle = {"image_size": 512, "patch_size": 64}, scratch / "bundle"
        checkpoints.idefics3(scratch / "model", vision=vision, scale_factor=4, tiles_across=4)
        mmexport("build", scratch / "model", "-o", bundle, "--target", "cpu")
        print("| pages | file | peak memory | time for each page |\n|---|---|---|---|")
        for count in arguments.pages:
            size = (pdf := scratch / f"{count}.pdf").write_bytes(scans(count))
            options = "--prompt", "Convert this page.", "--max-new-tokens", 8, "-o", scratch / "out"
            run = mmexport("batch", bundle, pdf, *options)
            assert (scratch / "out" / f"{count}.txt").read_bytes().count(b"\f") == count - 1
            memory, seconds = f"{run.peak_gb * 1000:.0f} MB", f"{run.seconds / count:.2f} s"
            print(f"| {count} | {size / 1e6:.0f} MB | {memory} | {seconds} |", flush=True)


if __name__ == "__main__":
    main()
