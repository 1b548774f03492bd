import io
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, PngImagePlugin

from fastlook import read_image
from tests.media.pictures import (
    FIXTURES,
    as_stored,
    distance,
    encode,
    exif_of,
    png,
    srgb_profile,
    swapped_profile,
    upright,
)

pytestmark = pytest.mark.filterwarnings("ignore:A 16-bit picture")

SAME_PICTURE = [
    *("phone-sideways.jpg", "black-on-transparent.png", "grey.jpg", "scan-16-bit.png", "print-cmyk.jpg"),
    *("screenshot.webp", "really-a-png.JPG", "animated.gif"),
]
EXACT = {"JPEG": {"subsampling": 0}, "WEBP": {"lossless": True}, "AVIF": {"subsampling": "4:4:4"}}
WHITE = [255, 255, 255]


def both_ways(data):
    """A file must give the same pixels as bytes and as a PIL image, and those must be final."""
    image = read_image(data)
    assert (type(image), image.mode, image.info) == (Image.Image, "RGB", {})
    assert distance(read_image(Image.open(io.BytesIO(data))), image) == 0
    assert distance(read_image(image), image) == 0
    return np.asarray(image)


@pytest.mark.parametrize("name", SAME_PICTURE)
def test_pictures_as_people_save_them(name):
    expected = Image.open(FIXTURES / "expected.png").convert("RGB")
    assert distance(both_ways((FIXTURES / name).read_bytes()), expected) < 2


@pytest.mark.parametrize("size", [(1, 1), (313, 1), (3, 200), (31, 639)])
def test_thin_pictures(size):
    path = FIXTURES / "thin-{}x{}.png".format(*size)
    assert read_image(path).size == size
    assert distance(read_image(path), Image.open(path).convert("RGB")) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_the_bytes_decide_the_format(format, tmp_path):
    path = tmp_path / "picture.txt"
    path.write_bytes(encode(upright(), format, **EXACT.get(format, {})))
    assert distance(read_image(path), upright()) < 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "TIFF:tiff_lzw", "AVIF", "HEIC"])
def test_every_orientation_comes_out_upright(format, orientation):
    format, _, compression = format.partition(":")
    if format == "HEIC":
        pixels = read_image(FIXTURES / f"orientation-{orientation}.heic")
    else:
        options = {"compression": compression} if compression else EXACT.get(format, {})
        stored = as_stored(upright(), orientation)
        pixels = both_ways(encode(stored, format, exif=exif_of(orientation), **options))
    assert distance(pixels, upright()) < 2


@pytest.mark.parametrize("exif", [exif_of(0), exif_of(9), b"Exif\0\0not a directory"])
def test_a_senseless_orientation_is_ignored(exif):
    assert distance(read_image(encode(upright(), "PNG", exif=exif)), upright()) == 0


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "TIFF", "AVIF", "HEIC"])
def test_transparency_goes_onto_white(format):
    pixels, expected = np.dstack((upright(), np.full((32, 48), 255, np.uint8))), upright()
    pixels[:, :16], expected[:, :16] = 0, 255
    if format == "HEIC":
        result = read_image(FIXTURES / "transparent.heic")
    else:
        result = both_ways(encode(pixels, format, **EXACT.get(format, {})))
    assert distance(result, expected) < 2


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "key", "shown"),
    [
        (1, 0, b"\x40", b"\0\0", WHITE),
        (2, 0, b"\x60", b"\0\1", [170] * 3),
        (4, 0, b"\x35", b"\0\3", [85] * 3),
        (8, 0, b"\7\x09", b"\0\7", [9] * 3),
        (16, 0, struct.pack(">2H", 1000, 1001), struct.pack(">H", 1000), [4] * 3),
        (8, 2, bytes([1, 2, 3, 1, 2, 4]), struct.pack(">3H", 1, 2, 3), [1, 2, 4]),
        (16, 2, bytes([1, 1, 2, 2, 3, 3, 1, 1, 2, 2, 4, 4]), bytes([1, 1, 2, 2, 3, 3]), [1, 2, 4]),
        (16, 4, bytes([0, 0, 0, 0, 9, 9, 255, 255]), None, [9] * 3),
        (16, 6, bytes([0] * 8 + [1, 1, 2, 2, 3, 3, 255, 255]), None, [1, 2, 3]),
    ],
)
def test_a_transparent_colour_at_every_depth(bits, colour_type, row, key, shown):
    assert both_ways(png(2, 1, bits, colour_type, [row], key)).tolist() == [[WHITE, shown]]


def test_a_palette_with_partial_transparency():
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 0, 0, 0, 9, 8, 7])
    data = encode(image, "PNG", transparency=bytes([0, 128, 255]))
    assert both_ways(data).tolist() == [[WHITE, [127] * 3, [9, 8, 7]]]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_even_when_dark(format):
    for values, expected in [([0, 257, 32896, 65535], [0, 1, 128, 255]), ([0, 100, 200, 255], [0, 0, 1, 1])]:
        assert both_ways(encode(np.array([values], np.uint16), format))[0, :, 0].tolist() == expected


def test_a_deep_tiff_in_which_zero_is_white():
    data = encode(np.array([[0, 65535]], np.uint16), "TIFF")
    photometric = struct.pack("<HHI", 262, 3, 1)
    assert both_ways(data.replace(photometric + b"\1", photometric + b"\0"))[0, :, 0].tolist() == [255, 0]


def test_ten_bit_heic():
    assert distance(read_image(FIXTURES / "10-bit.heic"), upright()) < 2


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "MPO"])
def test_an_animation_gives_its_first_frame_in_silence(format, recwarn):
    later = [Image.fromarray(255 - upright())]
    options = EXACT.get(format.replace("MPO", "JPEG"), {})
    data = encode(upright(), format, save_all=True, append_images=later, **options)
    assert distance(both_ways(data), upright()) < 2
    assert not recwarn


def linear_grey_profile():
    header = bytearray(srgb_profile()[:128])
    curve = b"curv" + struct.pack(">IIH2x", 0, 1, 256)
    header[:4], header[16:20] = struct.pack(">I", 144 + len(curve)), b"GRAY"
    return bytes(header) + struct.pack(">I4sII", 1, b"kTRC", 144, len(curve)) + curve


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_colour_profile_is_applied(format):
    data = encode(upright(), format, icc_profile=swapped_profile(), **EXACT.get(format, {}))
    assert distance(both_ways(data), upright()[..., ::-1]) < 2


def test_a_heics_colour_profile_is_applied():
    assert distance(read_image(FIXTURES / "profile.heic"), upright()[:31, :47, ::-1]) < 2


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_a_colour_profile_is_applied_to_palettes_and_under_alpha(mode):
    image = Image.fromarray(upright()).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert distance(both_ways(encode(image, "PNG", icc_profile=swapped_profile())), upright()[..., ::-1]) < 1


def test_a_grey_profile_is_applied():
    data = encode(Image.new("L", (1, 1), 128), "PNG", icc_profile=linear_grey_profile())
    assert distance(both_ways(data), [[[188] * 3]]) <= 1


@pytest.mark.parametrize("profile", [srgb_profile(), b"damaged", linear_grey_profile()], ids=len)
def test_a_profile_that_is_srgb_damaged_or_unfit_changes_nothing(profile):
    assert distance(both_ways(encode(upright(), "PNG", icc_profile=profile)), upright()) == 0


def in_mode(mode, rgba):
    """An image in this mode, the colours that it shows on white, and how far rounding may move them."""
    colour, alpha = rgba[..., :3], rgba[..., 3:] / 255
    grey, size = rgba[..., :1].repeat(3, axis=2), rgba.shape[1::-1]
    if mode == "1":
        return Image.fromarray(grey[..., 0] > 127), (grey > 127) * 255, 0
    if mode.startswith("I;16"):
        deep = (grey[..., 0].astype(np.uint16) * 257).astype(">u2" if mode == "I;16B" else "<u2")
        return Image.frombytes(mode, size, deep.tobytes()), grey, 0
    if mode == "F":
        return Image.fromarray(grey[..., 0].astype(np.float32) / 255), grey, 0
    if mode in ("L", "I"):
        return Image.fromarray(grey[..., 0]).convert(mode), grey, 0
    if mode in ("P", "PA"):
        image = Image.frombytes(mode, size, rgba[..., [0, 3][: len(mode)]].tobytes())
        image.putpalette([channel for index in range(256) for channel in (index, 255 - index, 7)])
        shown = np.dstack((grey[..., 0], 255 - grey[..., 0], np.full_like(grey[..., 0], 7)))
        return image, shown if mode == "P" else shown * alpha + 255 * (1 - alpha), 1
    if mode in ("LA", "La"):
        return Image.fromarray(rgba[..., [0, 3]]).convert(mode), grey * alpha + 255 * (1 - alpha), 2
    if mode in ("RGBA", "RGBa"):
        return Image.fromarray(rgba).convert(mode), colour * alpha + 255 * (1 - alpha), 2
    if mode == "LAB":  # eight bits of Lab are too coarse for vivid colours
        return Image.fromarray(grey).convert(mode), grey, 3
    return Image.fromarray(colour).convert(mode), colour, {"YCbCr": 3, "HSV": 7}.get(mode, 0)


@pytest.mark.parametrize("mode", Image.MODES)
@settings(max_examples=25)
@given(rgba=arrays(np.uint8, st.tuples(st.integers(1, 5), st.integers(1, 5), st.just(4))))
def test_every_mode_shows_its_colours(mode, rgba):
    image, expected, slack = in_mode(mode, rgba)
    before = image.tobytes()
    result = read_image(image)
    assert (image.mode, image.tobytes()) == (mode, before)
    assert result is not image
    assert (result.mode, result.size) == ("RGB", image.size)
    assert np.abs(np.asarray(result).astype(float) - expected).max() <= slack


@pytest.mark.parametrize("mode", ["L", "RGBA"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_turned_tiff_that_pillow_opened_by_name(mode, orientation, tmp_path):
    as_stored(upright(), orientation).convert(mode).save(
        path := tmp_path / "scan.tif", exif=exif_of(orientation)
    )
    with Image.open(path) as opened:
        for source in (opened, path):
            assert distance(read_image(source), Image.fromarray(upright()).convert(mode).convert("RGB")) == 0
        assert opened.filename == str(path)


def test_megabytes_of_text_do_not_spoil_a_png():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "<li/>" * 400_000, zip=True)
    Image.fromarray(upright()).save(file := io.BytesIO(), "PNG", pnginfo=history)
    assert np.array_equal(read_image(file), upright())
