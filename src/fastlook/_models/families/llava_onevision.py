"""LLaVA-OneVision: LLaVA-NeXT with larger grids that are pooled, and one tile each for several images."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._errors import LoadError
from fastlook._media.picture import ImagePlan
from fastlook._media.video.clip import Pixels, Timeline
from fastlook._models.families import llava
from fastlook._models.families.llava_next import GridPlan, LlavaNextVision, Size
from fastlook._models.family import Family
from fastlook._models.video import ClipPlan, Video, video_settings
from fastlook._models.vision.pixels import CLIP_STATISTICS, pad_into_square, read_pixel_settings
from fastlook._ops.reference import Ops

_POOLED_FROM = 1.1  # sides may be this many times too long before a grid is pooled


@dataclass(frozen=True)
class PooledPlan(GridPlan):
    pooled: Size = (0, 0)  # what the kept patches are interpolated to


@dataclass(frozen=True)
class FramePlan(GridPlan):
    side: int = 0  # its patches are interpolated to a square of so many; the clip's last frame adds a newline


class OneVisionVideo(Video):
    placeholder = "<video>"

    def __init__(self, checkpoint: Checkpoint, tile: int, across: int) -> None:
        saved = video_settings(checkpoint)
        super().__init__(saved, read_pixel_settings(saved, CLIP_STATISTICS), fps=None, max_frames=32)
        self._tile, self._side = tile, math.ceil(across / 2)
        self.least_tokens = self._side**2

    def plan(self, timeline: Timeline, indices: list[int], max_tokens: int | None) -> ClipPlan:
        plans = [
            FramePlan(self._side**2 + (at == len(indices) - 1), side=self._side) for at in range(len(indices))
        ]
        return ClipPlan(indices, (self._tile, self._tile), plans, "<image>" * len(plans))

    def reads(self, frames: Pixels, plan: ImagePlan) -> bool:
        return isinstance(plan, FramePlan) and (frames.shape[1], plan.side) == (self._tile, self._side)


class OneVision(LlavaNextVision):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        setting = checkpoint.config.vision_aspect_ratio
        tiles = setting.removeprefix("anyres_max_")
        if not tiles.isdecimal() or not int(tiles):
            raise LoadError(
                f"{checkpoint.name} sets vision_aspect_ratio={setting!r}; fastlook runs 'anyres_max_N'."
            )
        self._most_patches = int(tiles) * self.tile_tokens
        self.video = OneVisionVideo(checkpoint, self.tower.tile, self.tower.across)

    def plan(self, width: int, height: int, max_tokens: int | None, images: int) -> GridPlan:
        if images > 1:
            return GridPlan(self.tile_tokens + 1)
        return super().plan(width, height, max_tokens, images)

    def plan_on(self, grid: Size, width: int, height: int) -> GridPlan:
        plan = super().plan_on(grid, width, height)
        excess = math.sqrt(plan.kept[0] * plan.kept[1] / self._most_patches)
        if excess <= _POOLED_FROM:
            return plan
        columns, rows = (int(patches // excess) for patches in plan.kept)
        return PooledPlan(
            self.tile_tokens + rows * (columns + 1), grid, plan.content, plan.kept, (columns, rows)
        )

    def tiles(self, ops: Ops, pixels: Tensor, plan: ImagePlan) -> Tensor:
        assert isinstance(plan, GridPlan)
        if plan.grid == (0, 0):
            return pad_into_square(ops, pixels, self.tower.tile, self.pixels)[None]
        return super().tiles(ops, pixels, plan)

    def arrange(self, ops: Ops, features: Tensor, newline: Tensor, plan: GridPlan) -> Tensor:
        if isinstance(plan, FramePlan):
            square = features.unflatten(0, (self.tower.across, -1))[None].permute(0, 3, 1, 2)
            halved = F.interpolate(square, (plan.side, plan.side), mode="bilinear")[0].flatten(1).T
            return torch.cat((halved, newline[None]))[: plan.tokens]
        ordered = super().arrange(ops, features, newline, plan)
        if not isinstance(plan, PooledPlan):
            return ordered
        columns, rows = plan.pooled
        patches = ordered[self.tile_tokens :].unflatten(0, (plan.kept[1], -1))[None, :, :-1]
        pooled = F.interpolate(patches.permute(0, 3, 1, 2), (rows, columns), mode="bilinear")
        lines = torch.cat((pooled[0].permute(1, 2, 0), newline.expand(rows, 1, -1)), dim=1)
        return torch.cat((ordered[: self.tile_tokens], lines.flatten(0, 1)))

    def working_bytes(self, max_tokens: int, itemsize: int) -> int:
        pooling = 3 * self._most_patches * self.hidden_size * itemsize
        return super().working_bytes(max_tokens, itemsize) + pooling


def family(checkpoint: Checkpoint) -> Family:
    return llava.family(checkpoint, OneVision)
