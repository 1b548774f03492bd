import base64
import contextlib
import io
from urllib.parse import quote

import numpy as np
import pytest
import torch
from PIL import Image

from fastlook import InputError, read_image
from tests.media.pictures import FIXTURES, distance, encode, upright

PNG = encode(upright(), "PNG")


def written_buffer():
    buffer = io.BytesIO()
    buffer.write(PNG)
    return buffer


SOURCES = {
    "bytes": lambda: PNG,
    "bytearray": lambda: bytearray(PNG),
    "memoryview": lambda: memoryview(PNG),
    "buffer just written": written_buffer,
    "data URL": lambda: "data:image/png;base64," + base64.b64encode(PNG).decode(),
    "wrapped data URL": lambda: "DATA:;BASE64," + base64.encodebytes(PNG).decode(),
    "URL-safe data URL": lambda: "data:;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("="),
    "escaped data URL": lambda: "data:image/jpeg," + quote(PNG),
    "array": upright,
    "array with channels first": lambda: upright().transpose(2, 0, 1),
    "array read backwards": lambda: upright()[::-1].copy()[::-1],
    "floats to 1": lambda: upright() / 255,
    "floats to 255": lambda: upright().astype(np.float32),
    "int64": lambda: upright().astype(np.int64),
    "big-endian uint16": lambda: (upright().astype(np.uint16) * 257).astype(">u2"),
    "tensor": lambda: torch.from_numpy(upright()).permute(2, 0, 1),
    "tensor with channels last": lambda: torch.from_numpy(upright()),
    "tensor with a gradient": lambda: (torch.from_numpy(upright()) / 255).requires_grad_(),
    "bfloat16 tensor": lambda: torch.from_numpy(upright()).bfloat16(),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_pixels(kind):
    assert distance(read_image(SOURCES[kind]()), upright()) == 0


def test_every_way_to_name_a_file(tmp_path, monkeypatch):
    path = tmp_path / "mön 100% #1.png"
    path.write_bytes(PNG)
    monkeypatch.setenv("HOME", str(tmp_path))
    with path.open("rb") as file:
        for source in (path, str(path), path.as_uri(), f"~/{path.name}", file, file):
            assert distance(read_image(source), upright()) == 0


def test_grey_masks_and_alpha_in_arrays():
    assert np.asarray(read_image(np.array([[True, False]]))).tolist() == [[[255] * 3, [0] * 3]]
    assert np.asarray(read_image(np.full((1, 1, 1), 9, np.uint8))).tolist() == [[[9] * 3]]
    assert np.asarray(read_image(np.zeros((1, 1, 4), np.uint8))).tolist() == [[[255] * 3]]


def test_each_library_decides_a_shape_that_fits_both_orders():
    assert read_image(np.zeros((3, 200, 3), np.uint8)).size == (200, 3)
    assert read_image(torch.zeros(3, 200, 3)).size == (3, 200)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bad-cut-short.jpg", "cut-short or damaged JPEG"),
        ("bad-empty.png", "is empty"),
        ("bad-web-page.jpg", "is a web page"),
        ("absent.png", "does not exist"),
        ("README.md", "not an image"),
        ("../fixtures", "is a folder"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(name, cause):
    with pytest.raises(InputError, match=f"{name}' .*{cause}") as caught:
        read_image(FIXTURES / name)
    assert caught.value.param == "images"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC", "PDF"])
@pytest.mark.parametrize("kept", [0.3, 0.6, 0.9])
def test_a_cut_short_file_is_refused_in_every_format(format, kept):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    data = (FIXTURES / "orientation-1.heic").read_bytes() if format == "HEIC" else encode(noise, format)
    with pytest.raises(InputError, match=f"(?i)cut-short or damaged {format}"):
        read_image(data[: int(len(data) * kept)])


def test_a_heic_that_crashes_its_decoder_harms_nothing():
    data = (FIXTURES / "orientation-6.heic").read_bytes()
    with contextlib.suppress(InputError):  # a pi-heif that survives it may show the picture
        assert distance(read_image(data.replace(b"Exif", b"\xeaxif", 1)), upright()) < 2
    assert distance(read_image(data), upright()) < 2


@pytest.mark.parametrize("format", ["EPS", "ICO", "PCX", "PPM", "TGA", "JPEG2000"])
def test_other_decoders_stay_off(format):
    with pytest.raises(InputError, match="These work: JPEG, PNG"):
        read_image(encode(upright(), format))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "not NoneType"),
        (7, "not int"),
        ("", "does not exist"),
        ("nul\0byte", "cannot be read"),
        ("s3://bucket/key.png", "Only http"),
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,!!!!", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png;base64,", "is empty"),
        (base64.b64encode(PNG), "base64 text"),
        (b'<?xml version="1.0"?><svg/>', "SVG"),
        (io.StringIO("text"), "mode 'rb'"),
        (Image.new("RGB", (0, 4)), "is empty"),
        (np.zeros((0, 4)), "is empty"),
        (np.zeros((2, 8, 8, 3)), r"shape \[2, 8, 8, 3\]"),
        (np.zeros((8, 8, 8)), "1 to 4 channels"),
        (np.full((8, 8), np.nan), "from nan"),
        (np.full((8, 8), -1.8), "not normalized"),
        (np.full((8, 8), "a"), "not real numbers"),
        (torch.zeros(3, 8, 8, device="meta"), "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_a_bad_source_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        read_image(source)


def test_a_pil_image_is_refused_if_closed_early_or_cut_short():
    with Image.open(FIXTURES / "expected.png") as closed:
        pass
    with pytest.raises(InputError, match=r"expected\.png' was closed"):
        read_image(closed)
    with Image.open(FIXTURES / "bad-cut-short.jpg") as cut, pytest.raises(InputError, match="cut-short"):
        read_image(cut)


@pytest.mark.parametrize(
    "name", ["two\nlines\x1b[2J.png", "\udcff.png", "\ud800.png", "A" * 100_000], ids=len
)
def test_a_name_stays_one_short_line_of_text(name):
    with pytest.raises(InputError) as caught:
        read_image(name)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 300
