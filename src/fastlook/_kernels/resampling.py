"""The fixed-point weights of Pillow's resize, so that the device gives the very same pixels."""

import math

import numpy as np
from numpy.typing import NDArray

_PRECISION = 1 << 22
_REACH = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


def _filter(kind: str, x: NDArray[np.float64]) -> NDArray[np.float64]:
    if kind == "lanczos":
        return np.where((x >= -3) & (x < 3), np.sinc(x) * np.sinc(x / 3), 0)
    x = np.abs(x)
    if kind == "bilinear":
        return np.maximum(1 - x, 0)
    return np.where(
        x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0)
    )


def taps(length: int, new_length: int, kind: str) -> NDArray[np.int32]:
    """For each new pixel, the first old pixel that it draws on and then a weight for each from there."""
    scale = length / new_length
    stretch = max(scale, 1.0)
    reach = _REACH[kind] * stretch
    centres = (np.arange(new_length)[:, None] + 0.5) * scale
    first = np.maximum((centres - reach + 0.5).astype(np.int32), 0)
    end = np.minimum((centres + reach + 0.5).astype(np.int32), length)
    places = first + np.arange(2 * math.ceil(reach) + 1)
    weights = np.where(places < end, _filter(kind, (places - centres + 0.5) * (1 / stretch)), 0)
    weights /= weights.cumsum(axis=1)[:, -1:]  # summed in order, as Pillow does
    return np.hstack((first, (weights * _PRECISION + np.copysign(0.5, weights)).astype(np.int32)))
