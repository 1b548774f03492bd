"""Images given as NumPy arrays or tensors."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastlook._errors import InputError
from fastlook._limits import Limits, check_pixels
from fastlook._media.depth import deep_colour, to_eight_bits

_LABEL = "The image array"
_OVERSHOOT = 0.25  # how far below 0 resampling may push a float


def is_array(source: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported torch
    return isinstance(source, np.ndarray) or (torch is not None and isinstance(source, torch.Tensor))


def from_array(source: Any, limits: Limits) -> Image.Image:
    shape = tuple(source.shape)
    channels_first = _channels_first(shape, is_tensor=not isinstance(source, np.ndarray))
    height, width = shape[1:] if channels_first else shape[:2]
    check_pixels(width, height, _LABEL, limits)
    values = source if isinstance(source, np.ndarray) else _from_tensor(source)
    values = np.moveaxis(values, 0, 2) if channels_first else np.atleast_3d(values)
    values = np.ascontiguousarray(_eight_bits(values))
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def _channels_first(shape: tuple[int, ...], is_tensor: bool) -> bool:
    """Where both orders fit, each library's own custom decides."""
    if len(shape) == 2:
        return False
    if len(shape) != 3 or min(shape[0], shape[2]) > 4 or 0 in shape:
        raise InputError(
            f"{_LABEL} has shape {list(shape)}. Pass one image as [height, width], "
            "[height, width, channels] or [channels, height, width], with 1 to 4 channels.",
            "images",
        )
    return shape[0] <= 4 and (is_tensor or shape[2] > 4)


def _from_tensor(tensor: Any) -> NDArray[Any]:
    try:
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{_LABEL} cannot be read: {error}", "images") from error


def _eight_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    kind, size = values.dtype.kind, values.dtype.itemsize
    if kind not in "buif":
        raise InputError(f"{_LABEL} holds {values.dtype}, not real numbers.", "images")
    if kind == "b":
        return to_eight_bits(values, 1)
    if kind == "u" and size <= 2:
        return values if size == 1 else deep_colour(values)
    low, high = float(values.min()), float(values.max())
    if not -_OVERSHOOT <= low <= high <= 65535:
        raise InputError(
            f"{_LABEL} has values from {low:g} to {high:g}. "
            "Pass pixels from 0 to 1, to 255 or to 65535, not normalized ones.",
            "images",
        )
    return to_eight_bits(values)
