"""A decoded image, and the plan for turning it into tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Picture:
    """Or frames of a clip that are encoded together, along a first axis."""

    pixels: NDArray[np.uint8]  # [height, width, 3]: upright sRGB, contiguous, never written to
    digest: bytes  # equal digests mean equal size and pixels

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.pixels.shape[-2], self.pixels.shape[-3]


@dataclass(frozen=True)
class ImagePlan:
    """What a family will do with an image of one size. Families add fields; all are hashable values.

    An image's features depend on its pixels and its plan alone, so the two make a cache key.
    """

    tokens: int  # rows of features, each of which takes the place of one placeholder token
