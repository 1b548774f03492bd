"""What every kind of clip has in common."""

import hashlib
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastlook._errors import InputError, LimitError
from fastlook._limits import Limits

Pixels = NDArray[np.uint8]
Size = tuple[int, int]  # width and height
Resize = Callable[[Pixels, Size], Pixels]  # takes [height, width, 3]
_MOST_THREADS = 16
_PIXELS_AT_ONCE = 2**26  # of one frame for each thread; a decoder holds several


@dataclass(frozen=True)
class Timeline:
    """A clip as if its rate were steady: frame `i` is what shows at `i / rate` seconds."""

    size: Size  # as shown: upright, in square pixels
    frames: int
    rate: float

    @property
    def seconds(self) -> float:
        return self.frames / self.rate


class Deadline:
    """For all the clips of one request."""

    def __init__(self, limits: Limits) -> None:
        self._seconds = limits.max_video_decode_seconds
        self._end = time.monotonic() + self._seconds

    def check(self, label: str) -> None:
        if time.monotonic() > self._end:
            raise LimitError(
                f"{label} takes more than {self._seconds} seconds to decode. "
                "Lower max_frames, send a shorter clip, or raise max_video_decode_seconds.",
                "videos",
            )

    def expire(self) -> None:
        """Stops the threads that still decode."""
        self._end = -1.0


class Frames:
    """Chosen frames at the model's size. Threads may `put` different ones; after that, nobody writes."""

    def __init__(self, indices: Sequence[int], size: Size, resize: Resize) -> None:
        self.indices, self.size, self._resize = indices, size, resize
        self.pixels: Pixels = np.empty((len(indices), size[1], size[0], 3), np.uint8)
        self.digests = [b""] * len(indices)

    def put(
        self, slots: Sequence[int], upright: Pixels, finish: Callable[[Pixels], Pixels] | None = None
    ) -> None:
        resized = self._resize(upright, self.size)
        self.pixels[slots[0]] = finish(resized) if finish else resized
        digest = hashlib.sha256(self.pixels[slots[0]].data).digest()
        for slot in slots:
            self.digests[slot] = digest
        for slot in slots[1:]:
            self.pixels[slot] = self.pixels[slots[0]]


class Clip(ABC):
    """Thread-safe. It keeps the frames that it decoded last."""

    timeline: Timeline
    is_sampled = False  # whether the caller chose its frames

    def __init__(self, label: str) -> None:
        self.label = label
        self.kept: Frames | None = None
        self._lock = threading.Lock()

    def frames(self, indices: Sequence[int], size: Size, resize: Resize, deadline: Deadline) -> Frames:
        """`indices` do not fall."""
        with self._lock:
            frames = self.kept
            if frames is None or (frames.indices, frames.size) != (indices, size):
                frames = Frames(indices, size, resize)
                self._decode(frames, deadline)
                self.kept = frames
            return frames

    @abstractmethod
    def _decode(self, frames: Frames, deadline: Deadline) -> None:
        """Puts every frame."""

    @property
    def _threads(self) -> int:
        width, height = self.timeline.size
        return min(os.cpu_count() or 1, _MOST_THREADS, max(_PIXELS_AT_ONCE // (width * height), 2))


def check_frame(size: Size, label: str, limits: Limits) -> None:
    if min(size) < 1:
        raise InputError(f"{label} is damaged: its frames have no size. Export it again.", "videos")
    if size[0] * size[1] > limits.max_video_pixels:
        raise LimitError(
            f"{label} has frames of {size[0]:,}×{size[1]:,} pixels, more than the limit of "
            f"{limits.max_video_pixels:,}. Shrink it, or raise max_video_pixels.",
            "videos",
        )
