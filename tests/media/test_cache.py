import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fastlook import FastlookWarning, Limits, read_image
from fastlook._media.cache import PictureReader
from tests.media.pictures import FIXTURES, distance, encode, pages


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("size", [(1, 1), (333, 217), (40_000, 2), (1, 40_000)])
def test_a_picture_holds_the_pixels(size):
    for source in (noise(*size), encode(noise(*size), "PNG")):
        picture = PictureReader(Limits()).read(source)
        assert picture.size == size
        assert picture.pixels.flags.c_contiguous
        assert distance(picture.pixels, noise(*size)) == 0


def test_a_picture_is_what_read_image_shows():
    path = FIXTURES / "phone-sideways.jpg"
    assert distance(PictureReader(Limits()).read(path).pixels, read_image(path)) == 0


def test_a_file_is_remembered_by_content_not_by_name(tmp_path):
    reader, path = PictureReader(Limits()), tmp_path / "frame.png"
    path.write_bytes(encode(noise(8, 8), "PNG"))
    first = reader.read(path)
    assert reader.read(path.read_bytes()) is first
    path.write_bytes(encode(noise(8, 8, seed=1), "PNG"))
    assert reader.read(path).digest != first.digest
    assert distance(reader.read(path).pixels, noise(8, 8, seed=1)) == 0


def test_files_that_differ_in_one_byte_are_told_apart_however_long_ago_they_were_read():
    reader, file = PictureReader(Limits()), encode(noise(8, 8), "BMP")
    files = [file[:100] + bytes([value]) + file[101:] for value in range(20)]
    pictures = [reader.read(each) for each in files]
    assert len({picture.digest for picture in pictures}) == 20
    for each, picture in zip(files[::-1], pictures[::-1], strict=True):
        assert reader.read(bytearray(each)) is picture


def test_the_digest_of_pixels_covers_size_and_every_value():
    reader, pixels = PictureReader(Limits()), noise(8, 6)
    first = reader.read(pixels)
    assert reader.read(Image.fromarray(pixels)).digest == first.digest
    assert reader.read(pixels.reshape(8, 6, 3)).digest != first.digest
    pixels[-1, -1, -1] ^= 1
    assert reader.read(pixels).digest != first.digest
    assert distance(first.pixels, noise(8, 6)) == 0


def test_the_least_recent_file_goes_first():
    reader = PictureReader(Limits(), capacity_bytes=130_000)
    a, b, c = (encode(noise(100, 100, seed), "BMP") for seed in range(3))
    kept, dropped = reader.read(a), reader.read(b)
    for source in (a, c, encode(noise(200, 200), "BMP")):  # the last is too large to keep
        reader.read(source)
    assert reader.read(a) is kept
    assert reader.read(b) is not dropped
    reader.clear()
    assert reader.read(a) is not kept


def test_a_remembered_document_still_warns():
    reader = PictureReader(Limits())
    for _ in range(2):
        with pytest.warns(FastlookWarning, match="3 pages"):
            reader.read(pages("TIFF"))


def test_threads_may_share_an_unread_pil_image_or_an_open_file():
    reader, pixels = PictureReader(Limits(), capacity_bytes=0), noise(600, 600)
    data = encode(pixels, "PNG", compress_level=1)
    for source in (Image.open(io.BytesIO(data)), io.BytesIO(data)):
        with ThreadPoolExecutor(8) as pool:
            assert all(distance(p.pixels, pixels) == 0 for p in pool.map(reader.read, [source] * 8))
