"""The largest media that is read. `docs/inputs.md` states these."""

import warnings

from PIL import Image

MOST_PIXELS = 250_000_000  # in one image: the largest cameras in phones have 200 million
MOST_PIXELS_IN_ALL = 4 * MOST_PIXELS  # in one request's images, which are held together
MOST_FRAME_PIXELS = 8192 * 8192
MOST_FRAMES = 500_000  # in a file: over four hours at 30 a second
MOST_COUNTED_FRAMES = 120_000  # in a file that can only be counted, which then takes a second
MOST_AUDIO_HOURS = 24


def lift_pillows_limit() -> None:
    """For a process that is ours alone. It would warn from 89 million pixels, and stop at 179."""
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS
    warnings.simplefilter("error", Image.DecompressionBombWarning)
