"""Frames of codes, and the delay pattern in which the model reads and writes them.

Sound is [time, codebooks] of codes. The model sees it between a begin and an end code, with codebook k
shifted k frames later, so that each code is chosen after the coarser ones of its moment.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Codebooks:
    count: int
    size: int  # the begin and end codes included
    begin: int
    end: int

    @property
    def offsets(self) -> np.ndarray:
        """Where each codebook starts in the table that they share."""
        return np.arange(self.count, dtype=np.int32) * self.size

    def delayed(self, codes: np.ndarray) -> np.ndarray:
        frames = np.full((len(codes) + self.count + 1, self.count), self.end, np.int32)
        for book in range(self.count):
            frames[: book + 1, book] = self.begin
            frames[book + 1 : book + 1 + len(codes), book] = codes[:, book]
        return frames

    def aligned(self, frames: np.ndarray) -> np.ndarray:
        """Undoes `delayed`, also for frames that were cut short. Stray begin and end codes become sound."""
        length = max(len(frames) - self.count - self.is_last(frames[-1]), 0)
        columns = [frames[book + 1 : book + 1 + length, book] for book in range(self.count)]
        return np.stack(columns, axis=1).clip(max=self.begin - 1)

    def is_last(self, frame: np.ndarray) -> bool:
        return bool((frame == self.end).all())
