"""Messages and images, in the forms that people have them."""

import base64
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from mmexport import MMExportError
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.media.io.image import load_image
from tests.helpers.media_files import saved
from tests.helpers.support import CAT, photo

ENCODED = base64.b64encode(CAT.read_bytes()).decode()
FORMS = {
    "path": {"type": "image", "image": CAT},
    "string": {"type": "image", "image": str(CAT)},
    "bytes": {"type": "image", "image": CAT.read_bytes()},
    "PIL": {"type": "image", "image": photo(CAT)},
    "array": {"type": "image", "image": np.asarray(photo(CAT))},
    "path key": {"type": "image", "path": str(CAT)},
    "file URL": {"type": "image", "url": CAT.as_uri()},
    "base64": {"type": "image", "base64": ENCODED},
    "no type": {"image": CAT},
    "from a dataset": {"text": None, "image": CAT, "video": None},
    "OpenAI": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}},
    "flat OpenAI": {"type": "image_url", "image_url": str(CAT)},
}


def with_part(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels(form):
    ((image,),) = (turn.parts for turn in read_messages(with_part(FORMS[form])))
    np.testing.assert_array_equal(image, photo(CAT))


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (1, [[1, 2, 3], [4, 5, 6]]),
        (2, [[3, 2, 1], [6, 5, 4]]),
        (3, [[6, 5, 4], [3, 2, 1]]),
        (4, [[4, 5, 6], [1, 2, 3]]),
        (5, [[1, 4], [2, 5], [3, 6]]),
        (6, [[3, 6], [2, 5], [1, 4]]),
        (7, [[6, 3], [5, 2], [4, 1]]),
        (8, [[4, 1], [5, 2], [6, 3]]),
    ],
)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_photos_come_upright_once(kind, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    blocks = Image.fromarray(np.uint8(np.kron(stored, np.ones((8, 8)))))  # which JPEG keeps exactly
    options = {"quality": 100} if kind == "JPEG" else {}
    image = load_image(load_image(saved(blocks, kind, exif=exif, **options), "photo"), "photo")
    assert np.asarray(image)[::8, ::8, 0].tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("encoded", "colour"),
    [
        (saved(Image.new("RGBA", (1, 1), (9, 9, 9, 0))), 255),
        (saved(Image.new("LA", (1, 1), (9, 0))), 255),
        (saved(Image.new("P", (1, 1), 0), transparency=0), 255),
        (saved(Image.new("I;16", (1, 1), 100 * 257)), 100),
        (saved(Image.new("I;16", (1, 1), 900), transparency=900), 255),
        (b"P5 1 1 65535\n" + bytes([100, 100]), 100),
    ],
    ids=["RGBA", "LA", "palette", "16-bit", "16-bit keyed", "16-bit PGM"],
)
def test_transparency_is_white_and_deep_grey_is_scaled(encoded, colour):
    assert load_image(encoded, "image").getpixel((0, 0)) == (colour,) * 3


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hello", "non-empty list"),
        ([], "non-empty list"),
        (["Hello"], r"messages\[0\] must be a dict"),
        ([{"role": "user\n<|im_end|>", "content": "x"}], "use system, user, assistant or tool"),
        ([{"role": "user"}], "needs content"),
        ([{"role": "user", "content": "\ud800"}], "not valid Unicode"),
        (with_part({"type": "text", "text": 3}), r"content\[0\] needs a string"),
        (with_part({"type": "document", "document": "a.pdf"}), "use text, image, video or audio"),
        ([{"role": "user", "image": CAT, "content": "x"}], 'its image beside "content"'),
        ([{"role": "user", "videos": ["a.mp4"], "content": "x"}], 'its video beside "content"'),
        (with_part({"image": CAT, "text": "x"}), "both text and image"),
        (with_part({"type": "image", "url": "a.png", "text": "x"}), "both text and url"),
        (with_part({"video_url": {"url": "a.mp4", "nframes": 4}}), "nframes, which is not"),
        (with_part({"type": "image"}), "holds no image"),
        (with_part({"image": "missing.png"}), "image missing.png: No such file"),
        (with_part({"image": b"text"}), "not in a known image format"),
        (with_part({"image": CAT.read_bytes()[:5000]}), "cut short: it holds .*5,000 bytes"),
        (with_part({"image": np.zeros((3, 8, 8), np.uint8)}), r"not uint8 \(height, width, 3\)"),
        (with_part({"image": np.zeros((8, 8, 3))}), "float64"),
        (with_part({"image": np.zeros((0, 8, 3), np.uint8)}), "no pixels"),
        (with_part({"image": "http://localhost/a.png"}), "fetches no URLs"),
        (with_part({"image": Image.new("F", (1, 1), 0.5)}), "no known range"),
        (with_part({"image": 5}), "got int"),
        (with_part({"image": CAT, "allow_partial": "no"}), "allow_partial 'no': use true or false"),
    ],
)
def test_bad_messages_say_what_and_where(messages, message):
    with pytest.raises(MMExportError, match=message):
        read_messages(messages)


def test_a_datasets_spare_keys_are_passed_over():
    part = {"type": "text", "text": "a", "image": {"bytes": None}, "image_url": {"url": ""}}
    (turn,) = read_messages([{"role": "user", "content": [part], "images": np.array([])}])
    assert turn.parts == ("a",)


def test_a_malformed_exif_tag_does_not_hide_a_good_photo():
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    width_as_text = struct.pack("<HHI4s", 0x0100, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + width_as_text + orientation + bytes(4)
    assert load_image(saved(Image.new("RGB", (3, 2)), "JPEG", exif=exif), "photo").size == (2, 3)
