"""LLaVA-NeXT: an overview tile, then a grid of tiles read row by row with the padding left out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._errors import LoadError
from fastlook._media.picture import ImagePlan
from fastlook._models.families import llava
from fastlook._models.family import Family
from fastlook._models.vision.pixels import centre_on, check_image_settings, cut_tiles, square
from fastlook._ops.reference import Ops

Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class GridPlan(ImagePlan):
    """With no grid, the overview and one newline."""

    grid: Size = (0, 0)  # in tiles
    content: Size = (0, 0)  # in pixels: the image, centred on the grid
    kept: Size = (0, 1)  # in patches: those in the middle that show the image; a newline ends each row


class LlavaNextVision(llava.LlavaVision):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        tile, pinpoints = self.tower.tile, checkpoint.config.image_grid_pinpoints
        if self.tile_tokens != self.tower.across**2:
            raise LoadError(
                f"{checkpoint.name} sets a vision_feature_select_strategy that leaves no square of patches. "
                "CLIP towers need 'default', and SigLIP towers 'full'."
            )
        if not pinpoints or any(length % tile for size in pinpoints for length in size):
            raise LoadError(f"{checkpoint.name}'s image_grid_pinpoints must be multiples of {tile} pixels.")
        self._grids = [(width // tile, height // tile) for height, width in pinpoints]

    def check_settings(self, checkpoint: Checkpoint) -> None:
        """Tiles are cut to size, so do_resize and do_center_crop change nothing."""
        tile = self.tower.tile
        check_image_settings(
            checkpoint,
            ("LlavaNext", "LlavaOnevision"),
            size=[*square(tile), {"shortest_edge": tile}],
            crop_size=square(tile),
            image_grid_pinpoints=[[list(size) for size in checkpoint.config.image_grid_pinpoints or ()]],
        )

    def plan(self, width: int, height: int, max_tokens: int | None, images: int) -> GridPlan:
        tile = self.tower.tile

        def merit(grid: Size) -> tuple[int, int]:
            """The most pixels of the image, then the least padding."""
            scale = min(grid[0] * tile / width, grid[1] * tile / height)
            return min(int(width * scale) * int(height * scale), width * height), -grid[0] * grid[1]

        ranked = sorted(self._grids, key=merit, reverse=True)
        best = self.plan_on(ranked[0], width, height)
        if max_tokens is None or best.tokens <= max_tokens:
            return best
        for grid in ranked[1:]:
            plan = self.plan_on(grid, width, height)
            if plan.tokens <= max_tokens and max(plan.content) > tile:  # or the overview shows as much
                return plan
        return min(best, GridPlan(self.tile_tokens + 1), key=lambda plan: plan.tokens)

    def plan_on(self, grid: Size, width: int, height: int) -> GridPlan:
        """Rounds as transformers does, since the models were tuned on its token counts."""
        full_width, full_height = (tiles * self.tower.tile for tiles in grid)
        if full_width / width < full_height / height:
            content = full_width, min(math.ceil(height * (full_width / width)), full_height)
        else:
            content = min(math.ceil(width * (full_height / height)), full_width), full_height
        columns, rows = (tiles * self.tower.across for tiles in grid)
        if width / height > columns / rows:
            rows -= (rows - int(round(height * (columns / width), 7))) // 2 * 2
        else:
            columns -= (columns - int(round(width * (rows / height), 7))) // 2 * 2
        return GridPlan(self.tile_tokens + rows * (columns + 1), grid, content, (columns, rows))

    def tiles(self, ops: Ops, pixels: Tensor, plan: ImagePlan) -> Tensor:
        assert isinstance(plan, GridPlan)
        tile, kind = self.tower.tile, self.pixels.filter
        overview = ops.resize(pixels, tile, tile, kind)[None]
        if 0 in plan.kept:
            return overview
        canvas = centre_on(ops.resize(pixels, *plan.content, kind), plan.grid[0] * tile, plan.grid[1] * tile)
        return torch.cat((overview, cut_tiles(canvas, tile)))

    def arrange(self, ops: Ops, features: Tensor, newline: Tensor, plan: GridPlan) -> Tensor:
        """The tiles' features, in the order that the decoder reads."""
        order = ops.upload(reading_order(self.tower.across, plan.grid, plan.kept))
        return ops.run(_unpad, features, newline[None], order)

    def load_arrangement(self, weights: Weights, ops: Ops) -> Callable[[Tensor, GridPlan], Tensor]:
        newline = weights.find("", "model", holding="image_newline").tensor("image_newline", self.hidden_size)
        return lambda features, plan: self.arrange(ops, features, newline, plan)

    def weight_bytes(self, itemsize: int) -> int:
        return super().weight_bytes(itemsize) + self.hidden_size * itemsize

    def working_bytes(self, max_tokens: int, itemsize: int) -> int:
        return self.tile_working_bytes(1 + max(columns * rows for columns, rows in self._grids), itemsize)


def _unpad(features: Tensor, newline: Tensor, order: Tensor) -> Tensor:
    return torch.cat((newline, features)).index_select(0, order)


@lru_cache(maxsize=256)
def reading_order(across: int, grid: Size, kept: Size) -> NDArray[np.int32]:
    """Indices into the newline (0), the overview's patches and the patches of each tile, in that order."""
    columns, rows = kept
    y = np.arange(rows)[:, None] + (grid[1] * across - rows) // 2
    x = np.arange(columns) + (grid[0] * across - columns) // 2
    tile = 1 + y // across * grid[0] + x // across
    patches = 1 + (tile * across + y % across) * across + x % across
    lines = np.pad(patches, ((0, 0), (0, 1)))
    return np.concatenate((1 + np.arange(across**2), lines.ravel()), dtype=np.int32)


def family(checkpoint: Checkpoint) -> Family:
    return llava.family(checkpoint, LlavaNextVision)
