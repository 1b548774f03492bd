import base64
import io
import struct

import numpy as np
import pytest
from PIL import Image

from fastlook import LimitError, Limits, read_image
from tests.media.pictures import FIXTURES, encode, png, upright


def test_a_huge_claim_is_refused_from_the_header(monkeypatch):
    monkeypatch.setattr(Image.core, "new", lambda *_: pytest.fail("allocated"))
    with pytest.raises(LimitError, match=r"40,000×40,000 pixels.*max_image_pixels"):
        read_image(png(40_000, 40_000, 8, 2, [b"\0"]))


@pytest.mark.parametrize("size", [(200_000_000, 1), (1, 200_000_000)])
def test_a_huge_line_is_refused(size):
    with pytest.raises(LimitError, match="no side may exceed"):
        read_image(png(*size, 1, 0, [b"\0"]))


def test_a_huge_frame_in_a_small_gif_is_refused():
    frame = b"," + struct.pack("<4HB", 0, 0, 40_000, 40_000, 0) + b"\2\2\x44\1\0;"
    with pytest.raises(LimitError, match="pixels"):
        read_image(b"GIF89a" + struct.pack("<2H3B", 1, 1, 0, 0, 0) + frame)


@pytest.mark.parametrize(
    "kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC", "PIL", "array"]
)
def test_the_pixel_limit_is_exact_for_every_source(kind):
    others = {"HEIC": FIXTURES / "orientation-1.heic", "PIL": Image.fromarray(upright()), "array": upright()}
    source = others[kind] if kind in others else encode(upright(), kind)
    assert read_image(source, limits=Limits(max_image_pixels=48 * 32)).size == (48, 32)
    with pytest.raises(LimitError, match="48×32"):
        read_image(source, limits=Limits(max_image_pixels=48 * 32 - 1))


def test_the_pixel_limit_holds_for_a_pdf():
    with pytest.raises(LimitError, match="max_image_pixels"):
        read_image(encode(upright(), "PDF"), limits=Limits(max_image_pixels=1000))


def test_the_byte_limit_is_exact_for_every_source():
    path = FIXTURES / "expected.png"
    data = path.read_bytes()
    for source in (path, data, io.BytesIO(data), "data:;base64," + base64.b64encode(data).decode()):
        assert read_image(source, limits=Limits(max_image_bytes=len(data))).size == (384, 192)
        with pytest.raises(LimitError, match="max_image_bytes"):
            read_image(source, limits=Limits(max_image_bytes=len(data) - 1))


def test_an_endless_stream_is_cut_off():
    class Endless:
        def read(self, count):
            return bytes(count)

    with pytest.raises(LimitError, match="max_image_bytes"):
        read_image(Endless(), limits=Limits(max_image_bytes=1000))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "TIFF", "AVIF"])
def test_pillows_own_limit_neither_applies_nor_changes(format, monkeypatch):
    data = encode(upright(), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(data).size == (48, 32)
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo():
    image = read_image(encode(Image.new("L", (16320, 12240), 90), "JPEG"))
    assert image.size == (16320, 12240)
    assert np.array_equal(image.getpixel((16319, 12239)), [90] * 3)
