"""Clips that are made of pictures: a list of frames, and an animated GIF, WebP or PNG."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, groupby
from typing import Any

import numpy as np
from PIL import Image

from fastlook._errors import InputError
from fastlook._limits import Limits
from fastlook._media import formats
from fastlook._media.cache import PictureReader
from fastlook._media.encoded import Encoded
from fastlook._media.srgb import normalize
from fastlook._media.video.clip import Clip, Deadline, Frames, Pixels, Timeline, check_frame

_HASTY_MS, _DEFAULT_MS = 10, 100  # browsers show a frame with no real delay for a tenth of a second


class FrameList(Clip):
    """All take the size that the first one is given."""

    is_sampled = True

    def __init__(self, sources: Sequence[Any], rate: float, pictures: PictureReader) -> None:
        super().__init__("The list of frames")
        if not len(sources):
            raise InputError("The list of frames is empty. Give at least one.", "videos")
        self._sources, self._pictures = sources, pictures
        self.timeline = Timeline(self._read(0).shape[1::-1], len(sources), rate)

    def _read(self, index: int) -> Pixels:
        source = self._sources[index]
        try:
            return self._pictures.read(source() if callable(source) else source).pixels
        except InputError as error:
            raise type(error)(f"In frame {index + 1} of a video: {error}", "videos") from error

    def _decode(self, frames: Frames, deadline: Deadline) -> None:
        def put(slot: int) -> None:
            deadline.check(self.label)
            frames.put([slot], self._read(frames.indices[slot]))

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(put, range(len(frames.indices))))


class Animation(Clip):
    def __init__(self, encoded: Encoded, format_name: str, limits: Limits, deadline: Deadline) -> None:
        super().__init__(encoded.label)
        self._data, self._format = encoded.data, format_name
        self._ends: list[float] = []  # of each picture, in milliseconds
        with self._opened() as image:
            for index in count():
                try:
                    image.seek(index)
                except EOFError:
                    break
                check_frame(image.size, self.label, limits)
                deadline.check(self.label)
                image.load()
                delay = image.info.get("duration") or 0
                self._ends.append(sum(self._ends[-1:]) + (delay if delay > _HASTY_MS else _DEFAULT_MS))
            # At the rate of its briefest picture, so that long pauses do not crowd the others out.
            frames = round(self._ends[-1] / np.diff([0, *self._ends]).min())
            self.timeline = Timeline(image.size, frames, 1e3 * frames / self._ends[-1])

    def _decode(self, frames: Frames, deadline: Deadline) -> None:
        times = [1e3 * (index + 0.25) / self.timeline.rate for index in frames.indices]
        with self._opened() as image:
            for shown, slots in groupby(range(len(times)), lambda at: bisect_right(self._ends, times[at])):
                deadline.check(self.label)
                image.seek(shown)
                frames.put(list(slots), np.array(normalize(image.copy())))

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            yield formats.open_raster(self._data, self._format)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # decoders report damage with errors of every type
            message = f"{self.label} is a cut-short or damaged {self._format}. Export it again."
            raise InputError(message, "videos") from error
