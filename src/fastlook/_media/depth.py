"""From samples of more than 8 bits to 8."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastlook._errors import FastlookWarning

_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262


def to_eight_bits(values: NDArray[Any], white: float | None = None) -> NDArray[np.uint8]:
    """Scales from 0..white. Types with no natural range take the smallest usual one that holds them."""
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    if white is None:
        top = float(scaled.max())
        # Resampling overshoots, so floats a little above 1 still mean 0..1.
        white = 1 if values.dtype.kind == "f" and top < 2 else 255 if top < 256 else deep_white(values, top)
    scaled *= 255 / white
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def deep_white(values: NDArray[Any], top: float | None = None) -> float:
    """White in 16-bit samples. Sensors fill only 10, 12 or 14 of the bits, and files seldom say so."""
    top = float(values.max()) if top is None else top
    # A dark picture that was widened from 8 bits holds multiples of 257.
    if 256 <= top < 2**14 and (values % 257).any():
        return next(2**bits - 1 for bits in (10, 12, 14) if top < 2**bits)
    if 0 < top < 2**12:
        warnings.warn(
            "A 16-bit picture holds only the lowest values, so it looks black. If it should not, scale them "
            "up to 65535, or save it with 8 bits.",
            FastlookWarning,
            stacklevel=2,
        )
    return max(65535, top)


def deep_grey(image: Image.Image, values: NDArray[Any]) -> Image.Image:
    if not image.mode.startswith("I;16"):
        return Image.fromarray(to_eight_bits(values))
    tags = getattr(image, "tag_v2", {})
    white: float = 4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else 65535
    if white == 65535 and "transparency" not in image.info:  # artwork is no sensor's data
        white = deep_white(values)
    levels = to_eight_bits(np.arange(65536), white)
    # Pillow inverts a TIFF in which 0 is white only up to 8 bits.
    return Image.fromarray((255 - levels if tags.get(_PHOTOMETRIC) == 0 else levels)[values])


def deep_colour(values: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """[height, width, channels]. A fourth channel is alpha, which may use more bits than colour does."""
    white = deep_white(values[..., :3])
    result = to_eight_bits(values, white)
    if values[..., 3:].max(initial=0) > white:
        result[..., 3:] = to_eight_bits(values[..., 3:], 65535)
    return result
