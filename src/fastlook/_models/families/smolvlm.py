"""SmolVLM and Idefics3: labelled tiles, then an overview; squares of patches are folded into one token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._media.picture import ImagePlan
from fastlook._media.video.clip import Pixels, Size, Timeline
from fastlook._models.family import Encoder, Family, Sliced, Vision
from fastlook._models.text_models import read_decoder
from fastlook._models.video import ClipPlan, Video, clock, video_settings
from fastlook._models.vision.layers import load_linear, load_norm
from fastlook._models.vision.pixels import (
    CANVAS_BYTES,
    SIGLIP_STATISTICS,
    check_image_settings,
    cut_tiles,
    read_pixel_settings,
)
from fastlook._models.vision.tile_tower import TileTower, read_tile_tower
from fastlook._ops.reference import Ops

_BORDER = "<fake_token_around_image>"
_LONGEST_SIDE = 4096  # the reference processor's own limit


@dataclass(frozen=True)
class SplitPlan(ImagePlan):
    resized: tuple[int, int]  # width and height after the first resize; a second one fills the grid
    columns: int = 0  # with no grid, the overview alone
    rows: int = 0


class SmolVideo(Video):
    """SmolVLM2: each frame is an overview, after a line that gives its time."""

    placeholder = "<video>"

    def __init__(self, checkpoint: Checkpoint, tile: int, tile_tokens: int) -> None:
        saved = video_settings(checkpoint)
        sampling = saved.get("video_sampling", {})
        pixels = read_pixel_settings(saved, SIGLIP_STATISTICS, "lanczos")
        super().__init__(saved, pixels, sampling.get("fps", 1), sampling.get("max_frames", 64))
        longest = (saved.get("size") or sampling.get("video_size", {})).get("longest_edge", 4 * tile)
        self._longest, self.least_tokens = min(longest, _LONGEST_SIDE), tile_tokens
        self._plan = SplitPlan(tile_tokens, (tile, tile))

    def _at_rate(self, frames: float) -> int:
        return round(frames)

    def choose(self, timeline: Timeline, count: int) -> list[int]:
        """A long clip loses its first and last second."""
        first, last = 0, timeline.frames - 1
        if timeline.seconds - 2 > self._max_frames * (self.fps or 1) and count <= last - 2 * timeline.rate:
            first, last = int(timeline.rate), min(int(timeline.frames - timeline.rate), last)
        return np.linspace(first, last, count, dtype=int).tolist()

    def plan(self, timeline: Timeline, indices: list[int], max_tokens: int | None) -> ClipPlan:
        from num2words import num2words  # slow to import

        duration = timedelta(seconds=int(timeline.seconds))
        lines = "".join(f"\nFrame from {clock(index / timeline.rate)}:<image>" for index in indices)
        text = (
            f"You are provided the following series of {num2words(len(indices))} frames "
            f"from a {duration} [H:MM:SS] video.\n{lines}\n\n"
        )
        return ClipPlan(indices, self._plan.resized, [self._plan] * len(indices), text)

    def reads(self, frames: Pixels, plan: ImagePlan) -> bool:
        return plan == self._plan

    def resize(self, pixels: Pixels, size: Size) -> Pixels:
        between = _with_longest_side(pixels.shape[1], pixels.shape[0], self._longest)
        return super().resize(super().resize(pixels, between), size)


class SmolVision(Vision):
    placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, saved = checkpoint.config, checkpoint.image_config
        self.image_token_id = config.image_token_id
        self.tower = read_tile_tower(config.vision_config, clip=False)
        self.pixels = read_pixel_settings(saved, SIGLIP_STATISTICS, "lanczos")
        self._fold: int = config.scale_factor
        self.token_patches, self.graph_tiles = self._fold**2, self.tower.graph_tiles
        self._tile_tokens = (self.tower.across // self._fold) ** 2
        self._hidden_size: int = config.text_config.hidden_size
        self._enlarges: bool = saved.get("do_resize", True)
        longest = saved.get("size", {}).get("longest_edge", 4 * self.tower.tile)
        self._longest: int = min(longest, _LONGEST_SIDE) if self._enlarges else _LONGEST_SIDE
        check_image_settings(
            checkpoint,
            ("Idefics3", "SmolVLM"),
            size=[{"longest_edge": longest}],
            max_image_size=[{"longest_edge": self.tower.tile}],
        )
        self._splits: bool = saved.get("do_image_splitting", True)
        self._tokenizer = checkpoint.tokenizer
        self._layout_ids = lru_cache(maxsize=None)(self._tokenize_layout)
        if config.model_type == "smolvlm":
            self.video = SmolVideo(checkpoint, self.tower.tile, self._tile_tokens)

    def plan(self, width: int, height: int, max_tokens: int | None, images: int) -> SplitPlan:
        tile = self.tower.tile
        keeps_size = not self._enlarges and max(width, height) <= self._longest
        native = (width, height) if keeps_size else _with_longest_side(width, height, self._longest)
        size = native
        while self._splits and max(size) > tile:
            columns, rows = _grid(*size, tile)
            tokens = (columns * rows + 1) * self._tile_tokens
            if max_tokens is None or tokens <= max_tokens:
                return SplitPlan(tokens, size, columns, rows)
            size = _with_longest_side(width, height, (max(size) - 1) // tile * tile)
        return SplitPlan(self._tile_tokens, native)

    def expand(self, plan: ImagePlan) -> Sequence[tuple[int, int]]:
        assert isinstance(plan, SplitPlan)
        return self._layout_ids(plan.columns, plan.rows)

    def _tokenize_layout(self, columns: int, rows: int) -> list[tuple[int, int]]:
        """Tokenized whole: labels are plain text in older vocabularies, and two newlines may be one token."""
        image = self.placeholder
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{image}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "\n".join(filter(None, ["".join(lines), f"{_BORDER}<global-img>{image}{_BORDER}"]))
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [(i, self._tile_tokens if i == self.image_token_id else 1) for i in ids]

    def tiles(self, ops: Ops, pixels: Tensor, plan: ImagePlan) -> Tensor:
        """uint8 [tiles, side, side, 3]."""
        assert isinstance(plan, SplitPlan)
        tile, kind = self.tower.tile, self.pixels.filter
        resized = ops.resize(pixels, *plan.resized, kind)
        if not plan.rows:
            return ops.resize(resized, tile, tile, kind)[None]
        if plan.resized != (filled := (plan.columns * tile, plan.rows * tile)):
            resized = ops.resize(resized, *filled, kind)
        return torch.cat((cut_tiles(resized, tile), ops.resize(resized, tile, tile, kind)[None]))

    def shrink(self, ops: Ops, pixels: Tensor, plan: SplitPlan) -> Tensor:
        return (
            ops.resize(pixels, *plan.resized, self.pixels.filter)
            if plan.rows
            else self.tiles(ops, pixels, plan)
        )

    def load(self, weights: Weights, ops: Ops) -> Encoder:
        scope, transformer, fold = weights.under("model.vision_model"), self.tower.transformer, self._fold
        tower = TileTower(self.tower, self.pixels, scope, ops)
        norm = load_norm(scope, ops, "post_layernorm", transformer.width, transformer.eps)
        folded, across = transformer.width * fold**2, self.tower.across // fold
        name = "model.connector.modality_projection.proj"
        linear = load_linear(weights, ops, [name], (self._hidden_size, folded), biased=False)

        def project(states: Tensor) -> Tensor:
            squares = norm(states.flatten(0, 1)).view(-1, fold, across, fold * transformer.width)
            return ops.matmul(squares.transpose(1, 2).reshape(-1, folded), linear)

        def encode(images: Sequence[tuple[np.ndarray, ImagePlan]]) -> Sliced[list[Tensor]]:
            tiles = [
                ops.upload(pixels) if pixels.ndim == 4 else self.tiles(ops, ops.place_pixels(pixels), plan)
                for pixels, plan in images
            ]
            return [features[None] for features in (yield from tower(tiles, project))]

        return encode

    def weight_bytes(self, itemsize: int) -> int:
        connector = self.tower.transformer.width * (2 + self._fold**2 * self._hidden_size)
        return (self.tower.parameters + connector) * itemsize

    def working_bytes(self, max_tokens: int, itemsize: int) -> int:
        tiles = min(
            math.ceil(self._longest / self.tower.tile) ** 2 + 1, max(max_tokens // self._tile_tokens, 1)
        )
        features = tiles * self._tile_tokens * self._hidden_size * itemsize
        return CANVAS_BYTES + self.tower.working_bytes(tiles, itemsize) + 2 * features


def _with_longest_side(width: int, height: int, longest: int) -> tuple[int, int]:
    """Here and in `_grid`, the order of the divisions decides the rounding, so it is the reference's."""
    aspect = width / height
    short = int(longest / aspect) if width >= height else int(longest * aspect)
    short = max(short + short % 2, 1)
    return (longest, short) if width >= height else (short, longest)


def _grid(width: int, height: int, tile: int) -> tuple[int, int]:
    aspect, long = width / height, math.ceil(max(width, height) / tile)
    short = int(long * tile / aspect) if width >= height else int(long * tile * aspect)
    short = max(math.ceil(short / tile), 1)
    return (long, short) if width >= height else (short, long)


def family(checkpoint: Checkpoint) -> Family:
    return Family(read_decoder(checkpoint), SmolVision(checkpoint), body_prefixes=("model.text_model",))
