"""Reading a PDF's pages, choosing pages, and arrays that are not plain RGB."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pikepdf
import pytest
from PIL import Image
from reportlab.lib import colors

from mmexport.runtime.bundle.preprocessing import MediaSpecs, Square, TileGrid
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.messages import INLINE, read_parts
from mmexport.runtime.media.io import pdf
from mmexport.runtime.media.io.image import rendered
from mmexport.runtime.media.processors.registry import Processors
from tests.helpers.media_files import saved
from tests.helpers.pdf_files import drawn, edited, locked, pdf_of, scanned, sheet
from tests.runtime.media.test_processors import patch_spec, tile_spec

A4 = (595.28, 841.89)
THREE = pdf_of(1, 2, 3)
TILES = tile_spec()
GRID = TileGrid(
    min_tiles=1, max_tiles=12, **TILES.model_dump(exclude={"kind", "longest_edge", "split"})
)
SQUARE = Square(pixels=TILES.pixels, side=4, token_edge=28)


def pages(source, **options):
    return read_parts({"it": {"image": source, **options}})


def assert_shows(items, *images):
    assert len(items) == len(images)
    for item, image in zip(items, images, strict=True):
        np.testing.assert_array_equal(rendered(item), image)


def with_page(**entries):
    def change(document):
        for name, value in entries.items():
            document.pages[0].obj[f"/{name}"] = value

    return edited(pdf_of(1), change)


def planned(spec, items):
    return Processors(MediaSpecs(image=spec)).plan(items, 1, 8192)


SAVED_AS = {
    "plain": THREE,
    "for the web": edited(THREE, linearize=True),
    "object streams": edited(THREE, object_stream_mode=pikepdf.ObjectStreamMode.generate),
    "only editing is locked": locked(THREE, password=""),
    "text before it": b"\xef\xbb\xbf\r\nContent-Type: application/pdf\r\n\r\n" + THREE,
    "German before it": "Warnung: ungültig\n".encode() + THREE,
    "a web page after it": THREE + b"<html>" + b"thanks " * 900,
    "padded": THREE + bytes(9000),
    "a wrong index": THREE.replace(b"startxref\n", b"startxref\n1"),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_pages_have_their_pixels_however_the_file_was_saved(how, tmp_path):
    (path := tmp_path / "счёт 猫 (1).JPG").write_bytes(SAVED_AS[how])
    for source in (path, SAVED_AS[how]):
        assert_shows(pages(source), *map(sheet, (1, 2, 3)))


def test_an_image_that_mentions_a_pdf_is_still_an_image():
    assert_shows(pages(saved(sheet(1), "GIF", comment=b"from %PDF-1.4\n")), sheet(1))
    assert not pdf.is_pdf(b"Our scanner writes %PDF-1.4 files.")


@pytest.mark.parametrize("degrees", [90, 180, 270, -90])
def test_a_page_is_turned_clockwise_and_cropped_as_it_says(degrees):
    turned = with_page(Rotate=degrees, CropBox=[10, 20, 110, 180])
    assert_shows(pages(turned), sheet(1).crop((10, 12, 110, 172)).rotate(-degrees, expand=True))


@pytest.mark.parametrize("has_appearance", [True, False])
def test_a_filled_in_field_is_drawn_with_no_highlight(has_appearance):
    def ink(value):
        def draw(canvas):
            style = {"fillColor": colors.white, "textColor": colors.black, "borderWidth": 0}
            canvas.acroForm.textfield(value, name="total", x=10, y=150, width=120, **style)
            canvas.showPage()

        def forget_appearance(document):
            del document.pages[0].Annots[0].AP
            document.Root.AcroForm.NeedAppearances = True

        content = drawn(draw) if has_appearance else edited(drawn(draw), forget_appearance)
        return np.asarray(pages(content)[0].read()).min(axis=2) < 255

    assert not ink("").any()
    short, long = ink("48"), ink("48213")
    assert 20 < short.sum() < long.sum()
    assert not long[48:].any()  # the field is in the top quarter


def test_a_comment_is_drawn_on_white_paper():
    red = {"/Subtype": pikepdf.Name.Square, "/Rect": [0, 96, 144, 192], "/IC": [1, 0, 0]}
    blank = drawn(lambda canvas: canvas.showPage())
    marked = edited(blank, lambda pdf: setattr(pdf.pages[0], "Annots", [pikepdf.Dictionary(red)]))
    image = pages(marked)[0].read()
    assert (image.getpixel((70, 40)), image.getpixel((70, 150))) == ((255, 0, 0), (255, 255, 255))


@pytest.mark.parametrize(
    ("spec", "points", "pixels"),
    [
        (TILES, A4, (1448, 2048)),
        (TILES, (14400, 3), (2048, 1)),
        (GRID, (300, 400), (3 * 512, 4 * 512)),
        (patch_spec(), A4, (1654, 2339)),  # 200 dpi
        (patch_spec(max_pixels=120_000), (600, 800), (300, 400)),
        (SQUARE, (300, 600), (112, 224)),
        (SQUARE, (14400, 3), (16384, 3)),
    ],
)
def test_a_page_is_rendered_at_the_size_that_the_model_uses(spec, points, pixels):
    (page,) = pages(drawn(lambda canvas: canvas.showPage(), points))
    assert Processors(MediaSpecs(image=spec)).sized(page).read().size == pixels


@pytest.mark.parametrize(
    ("spec", "size"),
    [
        (tile_spec(192, tile_size=64), (144, 192)),
        (GRID.model_copy(update={"tile_size": 48}), (144, 192)),
        (patch_spec(max_pixels=144 * 192), (144, 192)),
        (SQUARE, (112, 150)),
    ],
)
def test_a_page_gives_the_tower_what_its_image_does(spec, size):
    page, image = planned(spec, [*pages(scanned(sheet(1, size))), sheet(1, size)])
    assert page.grid == image.grid
    for ours, theirs in zip(page.tower_batches(2), image.tower_batches(2), strict=True):
        np.testing.assert_equal(ours, theirs)


def test_cache_keys_tell_pages_and_files_apart_and_nothing_is_rendered_for_them(monkeypatch):
    monkeypatch.delattr(pdf, "_render")
    keys = [each.digest for each in planned(TILES, [*pages(THREE), *pages(pdf_of(4))])]
    assert len(set(keys)) == 4
    assert planned(TILES, pages(THREE, pages=2))[0].digest == keys[1]


@pytest.mark.parametrize(
    ("chosen", "numbers"),
    [("2", [2]), (2, [2]), ("3, 1-2,2", [1, 2, 3]), ("2-", [2, 3]), ([1, 3], [1, 3]), ("3-9", [3])],
)
def test_pages_are_chosen_from_a_pdf_or_a_tiff(chosen, numbers):
    tiff = saved(sheet(1), "TIFF", save_all=True, append_images=[sheet(2), sheet(3)])
    for source in (THREE, tiff):
        assert_shows(pages(source, pages=chosen), *map(sheet, numbers))


@pytest.mark.parametrize("chosen", ["", "0", "3-1", "-2", "1,,2", "first", 1.5, True, [], {}])
def test_a_bad_choice_of_pages_is_refused(chosen):
    with pytest.raises(MMExportError, match=r"it\.pages is .*as in 1-3,7,10-"):
        pages(THREE, pages=chosen)


def _repeated(count):
    def change(document):
        page, tree = document.pages[0].obj, document.Root.Pages
        copies = [document.make_indirect(pikepdf.Dictionary(page)) for _ in range(count)]
        tree.Kids, tree.Count = copies, count

    return edited(drawn(lambda canvas: canvas.showPage()), change)


def _as_xfa(document):
    document.Root.AcroForm = pikepdf.Dictionary(Fields=[], XFA=document.make_stream(b"<xdp/>"))
    document.Root.NeedsRendering = True


def _with_huge_picture(document):
    (picture,) = document.pages[0].Resources.XObject.values()
    picture.Width = picture.Height = 20_000
    group = document.pages[0].as_form_xobject()
    document.add_blank_page().add_overlay(document.make_indirect(group))


REFUSALS = {
    "locked with a password: save a copy": lambda: pages(locked(THREE)),
    r"cut short: it holds [\d,]+ bytes": lambda: pages(THREE[: len(THREE) // 2]),
    "cut short": lambda: pages(SAVED_AS["for the web"][:-900]),
    "it is cut short": lambda: pages(THREE[:900] + bytes(len(THREE))),
    "damaged PDF": lambda: pages(b"%PDF-1.7\nnothing\n%%EOF"),
    "known image format, nor a PDF": lambda: pages(b"<html>Please log in</html>"),
    "pages cannot be frames": lambda: read_parts({"it": {"video": [THREE]}}),
    "dynamic XFA form": lambda: pages(edited(THREE, _as_xfa)),
    "ends at page 3, and the first page asked for is 4": lambda: pages(THREE, pages="4-"),
    "1,001 items, and the most is 1,000": lambda: pages(THREE, pages=[1] * 1001),
    "over 500 pages of PDF.*mmexport batch": lambda: pages(_repeated(501)),
    "20,001 pages, and the most is 20,000": lambda: pages(_repeated(20_001), pages=1),
    "page 2 of .* 20,000 x 20,000 pixels": lambda: pages(edited(pdf_of(1), _with_huge_picture))[
        1
    ].read(),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause_and_the_next_file_is_read(message):
    with pytest.raises(MMExportError, match=message):
        REFUSALS[message]()
    assert_shows(pages(THREE, pages=1), sheet(1))


def test_a_pdf_without_its_end_is_read_only_when_that_is_allowed():
    cut = THREE[: THREE.rindex(b"startxref")]
    with pytest.raises(MMExportError, match=r"without a PDF's end marker.*--allow-partial"):
        pages(cut)
    assert_shows(pages(cut, allow_partial=True), *map(sheet, (1, 2, 3)))


def test_drawing_stops_at_its_time_limit(monkeypatch):
    monkeypatch.setattr(pdf, "MOST_RENDER_SECONDS", 0)
    (page,) = pages(drawn(lambda canvas: [canvas.circle(70, 90, n / 9) for n in range(999)]))
    with pytest.raises(MMExportError, match=r"page 1 of .*drawing it takes over 0 s"):
        page.read()


def test_a_file_that_is_replaced_does_not_give_the_other_files_page(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(THREE)
    first, *_ = pages(path)
    path.write_bytes(pdf_of(4))
    with pytest.raises(MMExportError, match=r"page 1 of PDF .*a\.pdf: it changed"):
        first.read()


def test_threads_each_get_their_own_pages():
    def with_text(number):
        return drawn(lambda canvas: [canvas.drawString(9, y, f"{number} {y}") for y in range(180)])

    files = [with_text(n) if n % 2 else pdf_of(n) for n in range(16)]
    alone = [pages(each)[0].read() for each in files]
    with ThreadPoolExecutor(8) as threads:
        assert_shows([*threads.map(lambda each: pages(each)[0].read(), files * 8)], *alone * 8)


def test_a_file_part_holds_base64_or_for_a_local_caller_a_path(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(THREE)
    data = base64.b64encode(THREE).decode()
    for file in ({"file_data": data}, {"file_data": f"data:application/pdf;base64,{data}"}):
        inside = {"type": "file", "file": file | {"filename": "a.pdf", "pages": "2"}}
        assert_shows(read_parts({"it": inside}, INLINE), sheet(2))
    by_path = {"it": {"type": "file", "file": "a.pdf", "pages": 3}}
    assert_shows(read_parts(by_path, tmp_path), sheet(3))
    for file, message in (
        (str(path), "reads no files"),
        ({"file_id": "file-1"}, "no files are kept here"),
        ({"filename": str(path)}, "holds no file"),
    ):
        with pytest.raises(MMExportError, match=message):
            read_parts({"it": {"type": "file", "file": file}}, INLINE)


def test_arrays_may_be_grey_transparent_or_not_contiguous():
    rgb = np.array(sheet(1))
    grey, alpha = rgb[..., 0], np.where(np.arange(144) < 50, 0, 255).astype(np.uint8)
    rgba = np.dstack([rgb, np.broadcast_to(alpha, grey.shape)])
    for array, expected in (
        (grey, np.dstack([grey] * 3)),
        (rgb[..., :1], np.dstack([grey] * 3)),
        (rgba, np.where(alpha[:, None] == 0, 255, rgb)),
        (rgb[..., ::-1], Image.merge("RGB", sheet(1).split()[::-1])),
        (np.asfortranarray(rgb), rgb),
        (rgb[10:90:2, 5:], rgb[10:90:2, 5:].copy()),
    ):
        assert_shows(pages(array), expected)
    (video,) = read_parts({"it": {"video": np.stack([grey] * 2)}})
    np.testing.assert_array_equal(next(video.frames([1])), np.dstack([grey] * 3))
    for array in (rgb[..., :2], rgb[0, 0], rgb[None], grey / 255):
        with pytest.raises(MMExportError, match=r"not uint8 .* for RGBA .* for grey"):
            pages(array)
