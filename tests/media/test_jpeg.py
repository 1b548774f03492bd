"""The short way for plain JPEGs gives Pillow's pixels, or leaves the file to Pillow."""

import io
from itertools import product

import numpy as np
import pytest
from PIL import Image

from fastlook import InputError, Limits, read_image
from fastlook._media.cache import PictureReader
from fastlook._media.encoded import Encoded
from fastlook._media.jpeg import decode_plain_jpeg


def jpeg(width=67, height=45, mode="RGB", **options):
    noise = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def short_way(data):
    return decode_plain_jpeg(Encoded(data, "The image"), Limits())


@pytest.mark.parametrize("size", [(1, 1), (2, 33), (16, 16), (67, 45), (320, 3)])
def test_pixels_equal_pillows(size):
    for subsampling, progressive, quality in product((0, 1, 2), (False, True), (20, 95)):
        data = jpeg(*size, subsampling=subsampling, progressive=progressive, quality=quality)
        assert np.array_equal(short_way(data), read_image(data))


def test_turned_grey_and_cmyk_files_take_the_long_way():
    exif = Image.Exif()
    exif[274] = 6
    for data in (jpeg(exif=exif), jpeg(mode="L"), jpeg(mode="CMYK")):
        assert short_way(data) is None
        assert np.array_equal(PictureReader(Limits()).read(data).pixels, read_image(data))


def test_damaged_files_end_as_they_do_in_pillow():
    whole, random, refused = jpeg(), np.random.default_rng(0), 0
    for trial in range(300):
        data = bytearray(whole[: random.integers(3, len(whole))] if trial % 3 == 0 else whole)
        data[random.integers(3, len(data) + 1) - 1] = random.integers(256)
        try:
            expected = read_image(data)
        except InputError:
            refused += 1
            with pytest.raises(InputError):
                PictureReader(Limits()).read(data)
        else:
            assert np.array_equal(PictureReader(Limits()).read(data).pixels, expected)
    assert 50 < refused < 250
