"""From uint8 pixels to the rows that a patch embedding reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.metadata import warn_of_ignored
from fastlook._errors import LoadError
from fastlook._models.vision.layers import aligned, pad_to
from fastlook._ops.reference import Ops
from fastlook._ops.types import Filter, Linear

CLIP_STATISTICS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
SIGLIP_STATISTICS = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

_FILTERS: dict[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_LARGEST_SQUARE = 4096
# The largest canvas and the copies that resizing it makes.
CANVAS_BYTES = 2 * 3 * _LARGEST_SQUARE**2


@dataclass(frozen=True)
class PixelSettings:
    """A model's input is `value * scale + shift`, by channel."""

    filter: Filter
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    background: tuple[int, ...]  # the mean colour, which some families pad with


def read_pixel_settings(
    saved: Mapping[str, Any], statistics: tuple[Sequence[float], Sequence[float]], kind: Filter = "bicubic"
) -> PixelSettings:
    """`statistics` (mean and deviation) and `kind` stand in for what the image processor did not save."""
    resample = saved.get("resample")
    if resample is not None and resample not in _FILTERS:
        raise LoadError(
            f"This model's image processor sets resample={resample!r}, which is not supported. "
            "fastlook resizes with 1 (Lanczos), 2 (bilinear) or 3 (bicubic)."
        )

    def by_channel(key: str, default: Sequence[float]) -> Sequence[float]:
        value = saved.get(key, default)
        return [value] * 3 if isinstance(value, int | float) else value or default

    mean, deviation = by_channel("image_mean", statistics[0]), by_channel("image_std", statistics[1])
    background = tuple(int(value * 255) for value in mean)
    if not saved.get("do_normalize", True):
        mean, deviation = (0.0,) * 3, (1.0,) * 3
    factor = saved.get("rescale_factor", 1 / 255) if saved.get("do_rescale", True) else 1.0
    return PixelSettings(
        filter=kind if resample is None else _FILTERS[resample],
        scale=tuple(factor / spread for spread in deviation),
        shift=tuple(-centre / spread for centre, spread in zip(mean, deviation, strict=True)),
        background=background,
    )


def check_image_settings(checkpoint: Checkpoint, kinds: tuple[str, ...], **followed: Sequence[Any]) -> None:
    """Warns of each saved setting that has none of its `followed` values.

    `kinds` begin the names of the family's image processors. They read no other setting that matters.
    """
    saved = checkpoint.image_config
    # A switch that is null is off, as in transformers. Any other null is a setting left out.
    stated = {key: bool(value) if key.startswith("do_") else value for key, value in saved.items()}
    ignored = {key: saved[key] for key, values in followed.items() if stated.get(key) not in (None, *values)}
    if not (kind := saved.get("image_processor_type") or kinds[0]).startswith(kinds):
        ignored["image_processor_type"] = kind
    warn_of_ignored(f"The image processor of {checkpoint.name}", ignored)


def square(side: int) -> list[Any]:
    """The ways in which a square size is saved."""
    return [side, [side, side], {"height": side, "width": side}]


def centre_on(pixels: Tensor, width: int, height: int, colour: Sequence[int] = (0, 0, 0)) -> Tensor:
    """Pads [height, width, 3] on the device that it is on."""
    held_height, held_width = pixels.shape[:2]
    if (held_width, held_height) == (width, height):
        return pixels
    canvas = pixels.new_full((height, width, 3), colour[0])
    for channel in (1, 2):
        if colour[channel] != colour[0]:
            canvas[..., channel].fill_(colour[channel])
    top, left = (height - held_height) // 2, (width - held_width) // 2
    canvas[top : top + held_height, left : left + held_width] = pixels
    return canvas


def centre_of(pixels: Tensor, width: int, height: int) -> Tensor:
    top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
    return pixels[top : top + height, left : left + width]


def pad_into_square(ops: Ops, pixels: Tensor, side: int, settings: PixelSettings) -> Tensor:
    """The whole image on its mean colour, [side, side, 3]."""
    height, width = pixels.shape[:2]
    longest = max(width, height)
    if longest <= _LARGEST_SQUARE:
        return ops.resize(
            centre_on(pixels, longest, longest, settings.background), side, side, settings.filter
        )
    # Padding first would make a gigabyte of a 20,000-pixel strip. This differs by under a pixel's shift.
    width, height = (max(round(length * side / longest), 1) for length in (width, height))
    return centre_on(ops.resize(pixels, width, height, settings.filter), side, side, settings.background)


def cut_tiles(pixels: Tensor, side: int) -> Tensor:
    """[height, width, channels] to [tiles, side, side, channels], in reading order."""
    return pixels.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).flatten(0, 1)


class PatchEmbedding:
    """A strided convolution as a matrix product."""

    def __init__(self, ops: Ops, kernel: Tensor, settings: PixelSettings) -> None:
        """`kernel` is [width, 3, patch, patch]."""
        self._ops = ops
        self._patch = kernel.shape[-1]
        self._columns = aligned(3 * self._patch**2)
        self.linear: Linear = ops.prepare(
            pad_to(kernel.permute(0, 2, 3, 1).flatten(1), len(kernel), self._columns).contiguous()
        )
        self._scale, self._shift = torch.tensor([settings.scale, settings.shift], device=kernel.device)

    def rows(self, tiles: Tensor, blank: int = 0) -> Tensor:
        """uint8 [tiles, side, side, 3] to normalized patches; `blank` rows of zeros lead each tile's."""
        patch, across = self._patch, tiles.shape[1] // self._patch
        whole = tiles[:, : across * patch, : across * patch]  # SigLIP's 384 pixels hold 27 patches and a rest
        patches = whole.unflatten(2, (across, patch)).unflatten(1, (across, patch)).transpose(2, 3)
        rows = tiles.new_zeros((len(tiles), blank + across**2, self._columns), dtype=self._ops.dtype)
        torch.addcmul(
            self._shift, patches, self._scale, out=rows[:, blank:, : 3 * patch**2].view(patches.shape)
        )
        return rows.flatten(0, 1)
