"""A request's input as the model reads it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastlook._media.picture import ImagePlan, Picture


@dataclass(frozen=True, eq=False)
class PlacedImage:
    picture: Picture
    plan: ImagePlan
    rows: NDArray[np.int64]  # ascending indices of the `plan.tokens` tokens that its features replace
    key: bytes  # digest of picture and plan: equal keys mean equal features


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]  # placeholders already expanded
    images: tuple[PlacedImage, ...]
    positions: NDArray[np.int32]  # rotary positions [3, len(token_ids)]
