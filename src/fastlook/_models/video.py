"""How a family watches a clip: which frames, at what size, and the text around them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._media.picture import ImagePlan
from fastlook._media.video.clip import Pixels, Size, Timeline
from fastlook._models.vision.pixels import PixelSettings


class FrameSampling(NamedTuple):
    """A request's choices. None leaves one to the checkpoint."""

    fps: float | None = None
    max_frames: int | None = None
    max_video_tokens: int | None = None


@dataclass(frozen=True)
class ClipPlan:
    """Each group of frames is an item of its own, so a clip of any length is encoded in bounded memory."""

    indices: list[int]  # in the timeline; whole groups
    size: Size  # that frames are resized to
    plans: Sequence[ImagePlan]  # one for each group
    text: str  # what replaces the placeholder, with one image token for each group


def video_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """As in transformers, the image processor's stand in where a checkpoint saved none for video."""
    saved = checkpoint.processor_config.get("video_processor") or checkpoint.image_config
    return {key: value for key, value in saved.items() if value is not None}


class Video(ABC):
    """The family's `Encoder` gets a group as uint8 [group, height, width, 3], already resized."""

    placeholder: str  # the text that the chat template writes for one clip
    group = 1  # frames that are encoded together
    least_tokens: int  # of a group: under a tight budget, frames are dropped and not shrunk further

    def __init__(
        self,
        saved: Mapping[str, Any],
        pixels: PixelSettings,
        fps: float | None,
        max_frames: int,
        min_frames: int = 1,
    ) -> None:
        """The arguments are the family's defaults. With no `fps`, a clip gets `max_frames` if it has them."""
        self.saved, self.pixels = saved, pixels
        self.fps: float | None = saved.get("fps", None if "num_frames" in saved else fps)
        self._max_frames: int = saved.get("num_frames") or saved.get("max_frames", max_frames)
        self._min_frames: int = saved.get("min_frames", min_frames)

    def follows_settings(self, pictures: PixelSettings) -> bool:
        """Frames are always resized, and the tower normalizes them as it does pictures."""
        ours = self.pixels
        is_alike = np.allclose((ours.scale, ours.shift), (pictures.scale, pictures.shift))
        return is_alike and self.saved.get("do_resize", True)

    def count(self, timeline: Timeline, sampling: FrameSampling) -> int:
        """How many frames to take."""
        fps = sampling.fps or self.fps
        wanted = max(self._at_rate(timeline.seconds * fps), self._min_frames) if fps else timeline.frames
        return min(wanted, self.most_frames(sampling), timeline.frames)

    def most_frames(self, sampling: FrameSampling) -> int:
        return sampling.max_frames or self._max_frames

    def _at_rate(self, frames: float) -> int:
        return int(frames)

    def choose(self, timeline: Timeline, count: int) -> list[int]:
        return [index * timeline.frames // count for index in range(count)]

    @abstractmethod
    def plan(self, timeline: Timeline, indices: list[int], max_tokens: int | None) -> ClipPlan:
        """The most detailed plan with groups of at most `max_tokens`, or else the smallest."""

    @abstractmethod
    def reads(self, frames: Pixels, plan: ImagePlan) -> bool:
        """Whether a group that was planned for another model suits this one as it is."""

    def resize(self, pixels: Pixels, size: Size) -> Pixels:
        """transformers resizes frames with torch, which rounds unlike Pillow and is several times quicker."""
        if pixels.shape[1::-1] == size:
            return pixels
        if (kind := self.pixels.filter) == "lanczos":
            return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS))
        planes = torch.from_numpy(pixels if pixels.flags.writeable else pixels.copy())[None].permute(
            0, 3, 1, 2
        )
        return F.interpolate(planes, size[::-1], mode=kind, antialias=True)[0].permute(1, 2, 0).numpy()


def clock(seconds: float) -> str:
    return f"{int(seconds // 60):02d}:{int(seconds % 60):02d}"
