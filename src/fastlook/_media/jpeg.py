"""A shorter way for the commonest image: an upright sRGB JPEG, decoded straight into an array."""

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from fastlook._limits import Limits, check_pixels
from fastlook._media import formats
from fastlook._media.encoded import Encoded
from fastlook._media.srgb import needs_nothing


def decode_plain_jpeg(encoded: Encoded, limits: Limits) -> NDArray[np.uint8] | None:
    """The pixels that `Document` would give, since both use libjpeg-turbo. None leaves the file to it."""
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
