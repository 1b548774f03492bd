"""How Qwen's models watch a clip: in pairs of frames, with time in the positions or, from Qwen3, as text."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._media.picture import ImagePlan
from fastlook._media.video.clip import Pixels, Size, Timeline
from fastlook._models.video import ClipPlan, FrameSampling, Video, video_settings
from fastlook._models.vision.native_tower import NativeTowerConfig
from fastlook._models.vision.pixels import CLIP_STATISTICS, SIGLIP_STATISTICS, read_pixel_settings

_START, _ROW, _END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"


@dataclass(frozen=True)
class PairPlan(ImagePlan):
    columns: int  # in tokens
    rows: int
    time: int = 0  # rotary steps from the start of its clip
    continues: bool = False  # whether its positions start where those of the pair before it did


class Qwen2Video(Video):
    """Qwen2-VL takes a step in time for each pair, and Qwen2.5-VL `tokens_per_second` steps a second."""

    placeholder = f"{_START}<|video_pad|>{_END}"
    least_tokens = 32  # what Qwen3-VL gives a pair of its longest clips
    _AREAS = 128 * 28**2, 768 * 28**2
    _STATISTICS = CLIP_STATISTICS

    def __init__(self, checkpoint: Checkpoint, tower: NativeTowerConfig) -> None:
        saved = video_settings(checkpoint)
        super().__init__(
            saved, read_pixel_settings(saved, self._STATISTICS), fps=2, max_frames=768, min_frames=4
        )
        self.group, self._cell = tower.frames, tower.cell
        self._steps_a_second: float | None = getattr(
            checkpoint.config.vision_config, "tokens_per_second", None
        )
        size = saved.get("size", {})
        least, most = (saved.get(key) or size.get(key) for key in ("min_pixels", "max_pixels"))
        self._min_pixels: int = least or size.get("shortest_edge") or self._AREAS[0]
        self.max_pixels: int = most or size.get("longest_edge") or self._AREAS[1]

    def count(self, timeline: Timeline, sampling: FrameSampling) -> int:
        count = super().count(timeline, sampling)
        return count // self.group * self.group or count

    def choose(self, timeline: Timeline, count: int) -> list[int]:
        return torch.arange(0, timeline.frames, timeline.frames / count).int().tolist()[:count]

    def plan(self, timeline: Timeline, indices: list[int], max_tokens: int | None) -> ClipPlan:
        most = self.max_pixels
        if self.saved.get("cap_pixels_per_frame"):
            total = int(self.saved.get("max_video_tokens", 128_000) * self._cell**2 * 0.9)
            most = max(min(most, total * self.group // len(indices)), int(self._min_pixels * 1.05))
        pair, whole = self._pair(timeline.size, 1, most, max_tokens), self._whole(indices)
        step = np.float32(1)
        if self._steps_a_second:  # in float32, as transformers rounds it
            sampled_fps = len(indices) / timeline.frames * timeline.rate
            step = np.float32(self._steps_a_second) * np.float32(self.group / sampled_fps)
        plans = [
            replace(pair, time=int(np.float32(at) * step), continues=at > 0)
            for at in range(len(whole) // self.group)
        ]
        return ClipPlan(whole, self._size(pair), plans, _START + _ROW * len(plans) + _END)

    def reads(self, frames: Pixels, plan: ImagePlan) -> bool:
        return isinstance(plan, PairPlan) and frames.shape[:3] == (self.group, *self._size(plan)[::-1])

    def _size(self, pair: PairPlan) -> Size:
        return pair.columns * self._cell, pair.rows * self._cell

    def _whole(self, indices: list[int]) -> list[int]:
        return indices + indices[-1:] * (-len(indices) % self.group)

    def _pair(self, size: Size, frames: int, most: int, max_tokens: int | None) -> PairPlan:
        """`most`, and the checkpoint's least, are pixels over so many `frames`."""
        cell, area = self._cell, frames * size[0] * size[1]

        def within(pixels: int) -> list[int]:
            return [max(math.floor(length / math.sqrt(area / pixels) / cell), 1) for length in size]

        grid = [round(length / cell) for length in size]
        if frames * math.prod(grid) * cell**2 > most:
            grid = within(most)
        elif frames * math.prod(grid) * cell**2 < self._min_pixels:
            grid = [math.ceil(length * math.sqrt(self._min_pixels / area) / cell) for length in size]
        # A thin strip rounds up past any area, and memory is planned for the checkpoint's.
        planned = max(self.max_pixels // cell**2, 1)
        budget = planned if max_tokens is None else max(min(max_tokens, planned), 1)
        if math.prod(grid) > budget:
            grid = [min(cells, budget) for cells in within(frames * budget * cell**2)]
        return PairPlan(grid[0] * grid[1], grid[0], grid[1])


class Qwen3Video(Qwen2Video):
    """The checkpoint's areas are the whole clip's."""

    _AREAS = 128 * 32**2, 768 * 32**2
    _STATISTICS = SIGLIP_STATISTICS

    def count(self, timeline: Timeline, sampling: FrameSampling) -> int:
        return Video.count(self, timeline, sampling)

    def choose(self, timeline: Timeline, count: int) -> list[int]:
        return np.linspace(0, timeline.frames - 1, count).round().astype(int).tolist()

    def plan(self, timeline: Timeline, indices: list[int], max_tokens: int | None) -> ClipPlan:
        (width, height), most, whole = timeline.size, self.max_pixels, self._whole(indices)
        if self.saved.get("cap_pixels_per_frame"):
            each = min(self.saved.get("max_video_tokens", 768) * self._cell**2, most // len(indices))
            most = max(each, int(self._min_pixels * 1.05)) * len(indices)
        if (growth := self._cell / min(width, height)) > 1:
            width, height = int(width * growth), int(height * growth)
        pair = self._pair((width, height), len(whole), most, max_tokens)
        times = [index / timeline.rate for index in whole]
        middles = [(times[at] + times[at + self.group - 1]) / 2 for at in range(0, len(whole), self.group)]
        text = "".join(f"<{seconds:.1f} seconds>{_START}{_ROW}{_END}" for seconds in middles)
        return ClipPlan(whole, self._size(pair), [pair] * len(middles), text)
