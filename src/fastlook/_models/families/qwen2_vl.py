"""Qwen2-VL: images at their own size, and rotary positions on three axes. Its successors build on this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._media.picture import ImagePlan
from fastlook._models.families.qwen_video import PairPlan, Qwen2Video
from fastlook._models.family import Encoder, Family, Vision
from fastlook._models.text_models import read_decoder
from fastlook._models.vision.layers import read_activation
from fastlook._models.vision.native_tower import NativeTower, NativeTowerConfig, rotary_base
from fastlook._models.vision.pixels import (
    CANVAS_BYTES,
    CLIP_STATISTICS,
    centre_on,
    check_image_settings,
    read_pixel_settings,
)
from fastlook._models.vision.transformer import BlockNames, TransformerConfig
from fastlook._ops.reference import Ops

NAMES = BlockNames("blocks", ("norm1", "norm2"), ("attn.qkv",), "attn.proj", ("mlp.fc1",), "mlp.fc2")
_THINNEST = 200  # the reference processor refuses a more extreme aspect ratio; we pad up to it
_MOST_UNRESIZED = 16_384  # tokens: the published models' own limit, and what memory is planned for


@dataclass(frozen=True)
class NativePlan(ImagePlan):
    columns: int  # in tokens
    rows: int
    content: tuple[int, int]  # width and height in pixels; less than the grid's only for a padded strip


class QwenVision(Vision):
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    usual_pixels = 4 * 28**2, 1280 * 28**2  # the fewest and the most, where none are saved

    def __init__(
        self,
        checkpoint: Checkpoint,
        tower: NativeTowerConfig,
        prefixes: Sequence[str] = (),
        video: Qwen2Video | None = None,
    ) -> None:
        saved = checkpoint.image_config
        self.image_token_id = checkpoint.config.image_token_id
        self.depth = 1 + len(tower.taps)
        self.tower, self.token_patches = tower, tower.merge**2
        self.pixels = read_pixel_settings(saved, CLIP_STATISTICS)
        self._prefixes, self.video = prefixes, video
        self._max_frame_pixels = video.max_pixels if video else 0
        size = saved.get("size") or {}
        least, most = (saved.get(key) or size.get(key) for key in ("min_pixels", "max_pixels"))
        self._min_pixels: int = least or size.get("shortest_edge") or self.usual_pixels[0]
        self._max_pixels: int = most or size.get("longest_edge") or self.usual_pixels[1]
        if not saved.get("do_resize", True):
            self._min_pixels, self._max_pixels = 1, max(self._max_pixels, _MOST_UNRESIZED * tower.cell**2)
        self._read_settings(checkpoint)

    def _read_settings(self, checkpoint: Checkpoint) -> None:
        """Those that other families' subclasses have in their own way."""
        self._check_patches(checkpoint, "Qwen2")

    def _check_patches(self, checkpoint: Checkpoint, processor: str) -> None:
        tower = self.tower
        check_image_settings(
            checkpoint,
            (processor,),
            patch_size=[tower.patch],
            merge_size=[tower.merge],
            temporal_patch_size=[tower.frames],
        )

    def plan(self, width: int, height: int, max_tokens: int | None, images: int) -> NativePlan:
        cell = self.tower.cell
        padded = max(width, math.ceil(height / _THINNEST)), max(height, math.ceil(width / _THINNEST))
        columns, rows = self._native_grid(*padded)
        if max_tokens is not None and columns * rows > max_tokens:
            budget = max(max_tokens, 1)
            columns, rows = (min(cells, budget) for cells in self._grid_within(*padded, budget * cell**2))
        content = max(columns * cell * width // padded[0], 1), max(rows * cell * height // padded[1], 1)
        return NativePlan(columns * rows, columns, rows, content)

    def _native_grid(self, width: int, height: int) -> tuple[int, int]:
        cell = self.tower.cell
        columns, rows = round(width / cell), round(height / cell)
        if columns * rows * cell**2 > self._max_pixels:
            return self._grid_within(width, height, self._max_pixels)
        if columns * rows * cell**2 < self._min_pixels:
            growth = math.sqrt(self._min_pixels / (height * width))
            return math.ceil(width * growth / cell), math.ceil(height * growth / cell)
        return columns, rows

    def _grid_within(self, width: int, height: int, area: int) -> tuple[int, int]:
        excess = math.sqrt(height * width / area)
        columns, rows = (max(math.floor(length / excess / self.tower.cell), 1) for length in (width, height))
        return columns, rows

    def positions(self, length: int, images: Sequence[tuple[int, ImagePlan]]) -> NDArray[np.int32]:
        """An image or a clip takes as many positions as its longest axis has steps."""
        positions = super().positions(length, images)
        start = end = skipped = 0
        for first, plan in images:
            assert isinstance(plan, NativePlan | PairPlan)
            time, continues = (plan.time, plan.continues) if isinstance(plan, PairPlan) else (0, False)
            positions[:, end:first] -= skipped
            start, end = start if continues else first - skipped, first + plan.tokens
            positions[:, first:end] = start + np.indices((1, plan.rows, plan.columns)).reshape(3, -1)
            positions[0, first:end] += time
            skipped = end - start - max(plan.rows, plan.columns, time + 1)
        positions[:, end:] -= skipped
        return positions

    def shrink(self, ops: Ops, pixels: Tensor, plan: NativePlan) -> Tensor:
        return ops.resize(pixels, *plan.content, self.pixels.filter)

    def canvas(self, ops: Ops, pixels: Tensor, plan: ImagePlan) -> Tensor:
        """uint8 [height, width, 3], in whole cells."""
        assert isinstance(plan, NativePlan)
        resized, cell = self.shrink(ops, pixels, plan), self.tower.cell
        return centre_on(resized, plan.columns * cell, plan.rows * cell, self.pixels.background)

    def load(self, weights: Weights, ops: Ops) -> Encoder:
        scope = weights.find(*self._prefixes, holding="patch_embed.proj.weight")
        return self._encoder(NativeTower(self.tower, self.pixels, scope, ops), ops)

    def _encoder(self, tower: NativeTower, ops: Ops) -> Encoder:
        return lambda images: tower(
            [
                ops.upload(pixels) if pixels.ndim == 4 else self.canvas(ops, ops.place_pixels(pixels), plan)
                for pixels, plan in images
            ]
        )

    def weight_bytes(self, itemsize: int) -> int:
        return self.tower.parameters * itemsize

    def working_bytes(self, max_tokens: int, itemsize: int) -> int:
        area = self.tower.cell**2
        rounded_up = 2 * (self._min_pixels // area + 2) + _THINNEST  # small images and strips overshoot
        most = max(self._max_pixels // area, self._max_frame_pixels // area, rounded_up)
        return CANVAS_BYTES + self.tower.working_bytes(min(max_tokens, most), itemsize)


def read_tower(vision: Any, names: BlockNames, width: int, inner: int, out_width: int) -> NativeTowerConfig:
    activation = read_activation(vision.hidden_act)
    return NativeTowerConfig(
        transformer=TransformerConfig(
            names, vision.depth, width, inner, vision.num_heads, activation, eps=1e-6
        ),
        patch=vision.patch_size,
        merge=vision.spatial_merge_size,
        frames=vision.temporal_patch_size,
        out_width=out_width,
        rotary_base=rotary_base(vision),
    )


def sectioned_axes(text: Any, usual: Sequence[int] = (16, 24, 24)) -> list[int]:
    """Rotary pairs in three sections: time, height and width."""
    sections = text.rope_parameters.get("mrope_section", usual)
    return [index % 3 for index, pairs in enumerate(sections) for _ in range(pairs)]


def family_around(checkpoint: Checkpoint, tower: NativeTowerConfig) -> Family:
    axes = sectioned_axes(checkpoint.config.text_config)
    return Family(
        read_decoder(checkpoint, "qwen2", lambda _: axes),
        QwenVision(checkpoint, tower, ("visual", "model.visual"), Qwen2Video(checkpoint, tower)),
        body_prefixes=("model", "model.language_model"),
    )


def family(checkpoint: Checkpoint) -> Family:
    vision = checkpoint.config.vision_config
    inner = int(vision.embed_dim * vision.mlp_ratio)
    return family_around(checkpoint, read_tower(vision, NAMES, vision.embed_dim, inner, vision.hidden_size))
