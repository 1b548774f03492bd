import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from fastlook import FastlookWarning, InputError, LimitError, Limits, read_image, read_pages
from fastlook._media.reader import count_pages
from tests.media.pictures import FIXTURES, as_stored, distance, encode, pages, swapped_profile, upright

pytestmark = pytest.mark.filterwarnings("error")


def level(image):
    return image.getpixel((image.width // 2, image.height // 2))[0]


def pdf(box, content, page=b""):
    return (
        b"%%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 %d %d]/Contents 4 0 R%s>>endobj\n"
        b"4 0 obj<</Length %d>>stream\n%s\nendstream endobj\ntrailer<</Root 1 0 R>>"
    ) % (*box, page, len(content), content)


@pytest.mark.parametrize("format", ["TIFF", "PDF"])
def test_page_chooses(format):
    data = pages(format)
    assert count_pages(data) == 3
    assert [level(read_image(data, page=page)) for page in (1, 2, 3)] == [30, 120, 220]
    with pytest.raises(InputError, match="no page 4: it has 3 pages"):
        read_image(data, page=4)


@pytest.mark.parametrize("format", ["TIFF", "PDF"])
def test_without_page_the_first_is_used_and_the_rest_are_named(format, tmp_path):
    (tmp_path / "scan").write_bytes(pages(format))
    with pytest.warns(FastlookWarning, match="scan' has 3 pages.*pages 2 to 3 are left out"):
        assert level(read_image(tmp_path / "scan")) == 30


def test_a_pil_image_is_read_where_it_stands_and_left_there():
    image = Image.open(io.BytesIO(pages("TIFF")))
    with pytest.warns(FastlookWarning, match="3 pages"):
        assert level(read_image(image)) == 30
    image.seek(1)
    assert [level(read_image(image, page=page)) for page in (None, 3, None)] == [120, 220, 120]
    assert count_pages(image) == 3
    assert image.tell() == 1


@pytest.mark.parametrize("format", ["TIFF", "PDF"])
def test_read_pages_reads_the_file_once_and_yields_images_of_their_own(format, tmp_path):
    (path := tmp_path / "scan").write_bytes(pages(format))
    expected = [read_image(path, page=page) for page in (1, 2, 3)]
    lazy = read_pages(path)
    path.unlink()
    assert list(lazy) == expected


def test_read_pages_takes_every_source_and_keeps_to_the_limits():
    opened = Image.open(io.BytesIO(pages("TIFF")))
    assert [level(page) for page in list(read_pages(opened))] == [30, 120, 220]
    assert opened.tell() == 0
    assert list(read_pages(upright())) == [read_image(upright())]
    with pytest.raises(LimitError, match="max_image_pixels"):
        next(read_pages(pages("PDF"), limits=Limits(max_image_pixels=9)))
    with pytest.raises(InputError, match="does not exist"):
        read_pages("absent.pdf")


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiffs_pages_keep_their_own_profiles_and_turns(compression):
    buffer = io.BytesIO()
    kinds = [(6, {}), (1, {"icc_profile": swapped_profile()}), (3, {}), (1, {})]
    with TiffImagePlugin.AppendingTiffWriter(buffer) as tiff:
        for turn, options in kinds:
            stored = as_stored(upright()[..., ::-1] if options else upright(), turn)
            stored.save(tiff, "TIFF", tiffinfo={274: turn}, compression=compression, **options)
            tiff.newFrame()
    assert [distance(page, upright()) < 1 for page in list(read_pages(buffer))] == [True] * 4


def test_a_thumbnail_is_not_a_page():
    buffer = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(buffer) as tiff:
        for side, kind in [(8, 1), (64, 0)]:
            Image.new("L", (side, side)).save(tiff, "TIFF", tiffinfo={254: kind})
            tiff.newFrame()
    assert count_pages(buffer) == 1
    assert read_image(buffer).size == (64, 64)


def test_other_images_have_one_page():
    for source in (pages("GIF"), encode(upright(), "JPEG"), upright()):
        assert count_pages(source) == 1
        with pytest.raises(InputError, match=r"it has 1 page\."):
            read_image(source, page=2)


@pytest.mark.parametrize("page", [0, -1, 1.0, "1", True])
def test_a_bad_page_is_refused_by_name(page):
    with pytest.raises(InputError, match="counts from 1") as caught:
        read_image(pages("TIFF"), page=page)
    assert caught.value.param == "page"


def test_a_pdf_is_drawn_upright_on_white_at_200_dpi():
    red_bottom = b"1 0 0 rg 0 0 612 100 re f"
    image = read_image(pdf((612, 792), red_bottom))
    assert (image.size, image.getpixel((9, 2190)), level(image)) == ((1700, 2200), (255, 0, 0), 255)
    turned = read_image(pdf((612, 792), red_bottom, b"/Rotate 90"))
    assert (turned.size, turned.getpixel((9, 9))) == ((2200, 1700), (255, 0, 0))


def ink(image, box=None):
    return np.count_nonzero(np.asarray(image.convert("L").crop(box)) < 128)


def test_fields_are_drawn_in_a_file_that_declares_no_form():
    page = read_image(FIXTURES / "pdf-form-values-lost.pdf")
    assert ink(page, (230, 45, 400, 105)) > 300 and ink(page, (228, 200, 272, 244)) > 100  # value and tick
    undrawn = b"/Annots[<</Subtype/Widget/FT/Tx/T(a)/V(731.50)/DA(/Helv 12 Tf 0 g)/F 4/Rect[9 9 90 30]>>]"
    assert ink(read_image(pdf((99, 40), b"", undrawn))) > 300


def test_text_is_drawn_or_its_missing_font_is_warned_of():
    with warnings.catch_warnings(record=True, action="always") as said:
        page = read_image(FIXTURES / "pdf-cjk-blank.pdf")
    is_blank = not ink(page, (0, 0, page.width, 340))  # which depends on the machine's fonts
    assert ["fonts-noto-cjk" in str(each.message) for each in said] == [True] * is_blank


@pytest.mark.parametrize(
    ("font", "text"),
    [
        (
            b"/Subtype/Type0/BaseFont/STSong-Light/Encoding/UniGB-UCS2-H/DescendantFonts[<</Type/Font"
            b"/Subtype/CIDFontType0/BaseFont/STSong-Light/CIDSystemInfo<</Ordering(GB1)>> >>]",
            b"3 Tr <5408>",
        ),
        (b"/Subtype/Type1/BaseFont/Symbol", b"(abg)"),
        (
            b"/Subtype/Type3/FontBBox[0 0 1 1]/FontMatrix[1 0 0 1 0 0]/FirstChar 97/LastChar 97/Widths[1]"
            b"/CharProcs<</uni5408 4 0 R>>/Encoding<</Differences[97/uni5408]>>",
            b"(a)",
        ),
    ],
    ids=["a scan's hidden text", "Greek in a standard font", "a font that draws itself"],
)
def test_text_that_needs_no_font_is_not_warned_of(font, text):
    resources = b"/Resources<</Font<</F<</Type/Font%s>> >> >>" % font
    assert read_image(pdf((72, 72), b"BT /F 12 Tf 9 9 Td %s Tj ET" % text, resources)).size == (200, 200)


def test_a_poster_is_drawn_smaller():
    assert read_image(pdf((14400, 900), b"")).size == (4096, 256)


def test_pdfs_can_be_read_from_many_threads():
    data = pages("PDF")
    with ThreadPoolExecutor(8) as pool:
        levels = pool.map(lambda turn: level(read_image(data, page=turn % 3 + 1)), range(60))
    assert list(levels) == [30, 120, 220] * 20
