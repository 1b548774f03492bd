"""Sound files of less usual kinds: each is shown as a viewer shows it, or refused for what it is."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, PngImagePlugin

from fastlook import FastlookWarning, InputError, LimitError, Limits, read_image
from fastlook._media.cache import PictureReader
from tests.media.pictures import FIXTURES, as_stored, distance, encode, exif_of, png, upright

pytestmark = pytest.mark.filterwarnings("error")

GREY = upright()[..., :1].repeat(3, axis=2)
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def every_way(data):
    """As bytes, as a PIL image (twice) and as a model reads it. Reading the result changes nothing."""
    image, opened = read_image(data), Image.open(io.BytesIO(data))
    for other in (*map(read_image, (opened, opened, image)), PictureReader(Limits()).read(data).pixels):
        assert distance(other, image) == 0
    return np.asarray(image)


def tiff(values, planes=False, compression=1):
    """Written by hand, in the byte order of `values`."""
    order, (height, width, samples) = ">" if values.dtype.byteorder == ">" else "<", values.shape
    strips = [plane.tobytes() for plane in np.moveaxis(values, 2, 0)] if planes else [values.tobytes()]
    strips = [zlib.compress(strip) if compression == 8 else strip for strip in strips]
    sizes = [len(strip) for strip in strips]
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * samples, 259: [compression]}
    tags |= {262: [2 if samples == 3 else 1], 273: np.cumsum([512, *sizes[:-1]]), 277: [samples]}
    tags |= {278: [height], 279: sizes, 284: [1 + planes], 339: [" uif".index(values.dtype.kind)] * samples}
    head, lists = struct.pack(f"{order}HIH", 42, 8, len(tags)), b""
    for tag, numbers in tags.items():
        value = numbers[0] if len(numbers) == 1 else 256 + len(lists)
        head += struct.pack(f"{order}HHII", tag, 4, len(numbers), value)
        lists += struct.pack(f"{order}{len(numbers)}I", *numbers)
    start = (b"MM" if order == ">" else b"II") + head
    return start.ljust(256, b"\0") + lists.ljust(256, b"\0") + b"".join(strips)


def deep_png(values):
    height, width, samples = values.shape
    return png(
        width, height, 16, {1: 0, 3: 2, 4: 6}[samples], [row.astype(">u2").tobytes() for row in values]
    )


@pytest.mark.parametrize("format", ["TIFF", "BMP", "PNG", "JPEG"])
@pytest.mark.parametrize(
    ("dpi", "size"),
    [((204, 98), (48, 67)), ((100, 200), (96, 32)), ((300, 299), (48, 32)), ((300, 1), (48, 32))],
)
def test_pixels_are_made_square(format, dpi, size):
    pixels = every_way(encode(upright(), format, dpi=dpi, subsampling=0))
    assert distance(pixels, Image.fromarray(upright()).resize(size)) < 2


@pytest.mark.parametrize("format", ["TIFF", "PNG"])
def test_pixels_are_made_square_before_they_are_turned(format):
    data = encode(as_stored(upright(), 6), format, dpi=(200, 100), exif=exif_of(6))
    assert distance(every_way(data), Image.fromarray(upright()).resize((96, 32))) < 1


def test_square_pixels_keep_to_the_limit_and_leave_an_edited_copy_alone():
    data = encode(upright(), "BMP", dpi=(200, 100))
    with pytest.raises(LimitError, match="48×64"):
        read_image(data, limits=Limits(max_image_pixels=48 * 32))
    assert read_image(Image.open(io.BytesIO(data)).resize((48, 64))).size == (48, 64)
    shrunk = Image.open(io.BytesIO(encode(upright(), "TIFF", dpi=(200, 100))))
    shrunk.thumbnail((24, 24))
    assert read_image(shrunk).size == (24, 32)


@pytest.mark.parametrize("format", ["AVIF", "JPEG", "WEBP", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", [None, 3])
def test_an_orientation_in_xmp_is_stale(format, orientation):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    options = {"xmp": XMP, "pnginfo": text, "quality": 100, "subsampling": "4:4:4", "lossless": True}
    options |= {"exif": exif_of(orientation)} if orientation else {}
    if format == "TIFF":
        options = {"tiffinfo": {700: XMP, **({274: orientation} if orientation else {})}}
    data = encode(as_stored(upright(), orientation or 1), format, **options)
    assert XMP in data and distance(every_way(data), upright()) < 2


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_sensors_bits_are_spread_over_the_range(bits, channels):
    expected = upright() if channels == 3 else GREY
    values = np.rint(expected[..., :channels] * ((2**bits - 1) / 255)).astype(np.uint16)
    files = [tiff(values.astype(order), compression=kind) for order in ("<u2", ">u2") for kind in (1, 8)]
    for data in (*files, tiff(values, planes=channels == 3), deep_png(values)):
        assert distance(every_way(data), expected) < 0.1
    assert distance(read_image(values), expected) < 0.1


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_alpha_may_be_deeper_than_a_sensors_colour(opaque):
    values = np.dstack([upright().astype(np.uint16) * 16, np.full((32, 48), opaque, np.uint16)])
    assert distance(every_way(deep_png(values)), upright()) < 1


def test_a_dark_picture_stays_dark_and_a_black_one_is_warned_of():
    assert distance(every_way(deep_png((upright() // 4).astype(np.uint16) * 257)), upright() // 4) == 0
    with pytest.warns(FastlookWarning, match="looks black"):
        read_image(deep_png(upright()))


@pytest.mark.parametrize("kind", [">f4", ">i2", ">i4"])
def test_compressed_big_endian_numbers(kind):
    assert distance(every_way(tiff(GREY[..., :1].astype(kind), compression=8)), GREY) == 0


def test_hdr_of_paper_white_keeps_its_colours():
    pixels = every_way((FIXTURES / "hdr-washed-out.avif").read_bytes())
    assert distance(pixels[[3, 96], [3, 128]], [[255] * 3, [200, 30, 20]]) < 2


@pytest.mark.parametrize("curve", ["pq", "hlg"])
def test_hdr_heic(curve):
    assert distance(read_image(FIXTURES / f"hdr-{curve}.heic"), upright()) < 4


def stated(values, primaries, transfer):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
    return np.asarray(read_image(encode(np.array([values], np.uint8), "PNG", pnginfo=chunks)))[0]


@pytest.mark.parametrize(("transfer", "signals"), [(16, [97, 148, 170, 192]), (18, [97, 191, 225, 255])])
def test_hdr_highlights_stay_brighter_than_paper(transfer, signals):
    """BT.2408's grey card of 26 nits and its paper white of 203, then some 450 nits and 1,000."""
    card, paper, bright, peak = stated([[signal] * 3 for signal in signals], 9, transfer)[:, 0]
    assert abs(int(card) - 100) <= 1 and 235 < paper < bright < peak == 255


def test_wide_primaries_become_srgbs():
    assert distance(stated([[234, 51, 35]], 12, 13), [[255, 0, 0]]) < 1  # sRGB's red in Display P3


def test_only_the_primary_items_colours_count():
    data = (FIXTURES / "hdr-washed-out.avif").read_bytes()
    unlinked = data.replace(b"\1\2\x83\4", b"\1\2\x83\2")
    assert distance(read_image(unlinked), Image.open(io.BytesIO(unlinked)).convert("RGB")) == 0


def lettering(*inks, **options):
    image = Image.new("RGBA", (120, 40 * len(inks)))
    for row, ink in enumerate(inks):
        ImageDraw.Draw(image).text((4, 40 * row + 4), "North", ink, font_size=28, **options)
    return image


@pytest.mark.parametrize(
    ("artwork", "ground"),
    [
        (lettering("white"), 0),
        (lettering((255, 255, 255, 100)), 0),
        (Image.merge("RGBA", [lettering("white").getchannel("A")] * 4), 0),
        (lettering("red", "white"), 0),
        (lettering("black", "white"), 128),
        (lettering("black"), 255),
        (lettering((0, 0, 0, 100)), 255),
        (lettering("white", stroke_width=2, stroke_fill="black"), 255),
    ],
)
def test_the_ground_lets_artwork_show(artwork, ground):
    expected = Image.alpha_composite(Image.new("RGBA", artwork.size, (ground,) * 3), artwork).convert("RGB")
    assert distance(every_way(encode(artwork, "PNG")), expected) < 0.1


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_and_no_more(mode, progressive):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)).convert(mode)
    data = encode(noise, "JPEG", progressive=progressive)
    for lost in (1, 2):
        assert distance(PictureReader(Limits()).read(data[:-lost]).pixels, read_image(data)) == 0
    with pytest.raises(InputError, match="cut-short"):
        read_image(data[:-20])


def changed(format, old, new):
    return encode(upright(), format).replace(old, new, 1)


UNSUPPORTED = {
    "floating point": (FIXTURES / "sound-file-called-damaged.tif").read_bytes(),
    "type of samples": tiff(GREY[..., :1].astype(np.float64)),
    "number or type": tiff(np.tile(GREY, 3)),
    "compression 34712": tiff(GREY, compression=34712),
    "BigTIFF": b"MM\0+\0\x08\0\0" + struct.pack(">3Q", 16, 0, 0),
    "12-bit": changed("JPEG", b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"),
    "hierarchical": changed("JPEG", b"\xff\xc0", b"\xff\xc5"),
    "pixel depth": changed("BMP", b"\1\0\x18\0", b"\1\0\x40\0"),
    "vvc1": (FIXTURES / "orientation-1.heic").read_bytes().replace(b"hvc1", b"vvc1"),
}


@pytest.mark.parametrize("feature", UNSUPPORTED)
def test_an_unsupported_kind_is_not_called_damaged(feature):
    with pytest.raises(InputError, match=f"not supported .*{feature}.*Save it as"):
        read_image(UNSUPPORTED[feature])
