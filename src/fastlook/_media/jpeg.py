"""JPEGs through simplejpeg, which decodes straight into an array, and tells when data is missing."""

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from fastlook._limits import Limits, check_pixels
from fastlook._media import formats
from fastlook._media.encoded import Encoded
from fastlook._media.srgb import needs_nothing


def decode_plain_jpeg(encoded: Encoded, limits: Limits) -> NDArray[np.uint8] | None:
    """An upright sRGB JPEG's pixels, the same as Pillow's. None leaves any other file to `Document`."""
    if formats.format_of(encoded) != "JPEG":
        return None
    try:
        header = formats.open_raster(encoded.data, "JPEG")
        check_pixels(*header.size, encoded.label, limits)
        if not needs_nothing(header):
            return None
        pixels = np.empty((header.height, header.width, 3), np.uint8)
        decoded = simplejpeg.decode_jpeg(
            encoded.data, buffer=pixels, fastdct=False, fastupsample=False, strict=True
        )
    except Exception:  # `Document` has the messages, and forgives more
        return None
    return pixels if decoded.shape == pixels.shape else None


def with_end_marker(data: bytes) -> bytes:
    """The file made whole, or nothing if it lacks more. Pillow would fill in the rest with grey."""
    whole = data + b"\xff\xd9"
    try:
        stored = simplejpeg.decode_jpeg_header(whole)[2]
        simplejpeg.decode_jpeg(whole, "CMYK" if stored in ("CMYK", "YCCK") else "GRAY", strict=True)
    except ValueError:
        return b""
    return whole
