"""A request's input as the model reads it."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastlook._media.picture import ImagePlan, Picture
from fastlook._models.family import Vision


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


def place_image(vision: Vision, picture: Picture, plan: ImagePlan, token_ids: list[int]) -> PlacedImage:
    """Appends an image's tokens to `token_ids`."""
    tokens = vision.expand(plan)
    is_feature = np.fromiter(tokens, np.int64, len(tokens)) == vision.image_token_id
    key = hashlib.sha256(picture.digest + repr((picture.size, plan)).encode()).digest()
    placed = PlacedImage(picture, plan, len(token_ids) + np.flatnonzero(is_feature), key)
    token_ids += tokens
    return placed


def assemble(vision: Vision | None, token_ids: list[int], images: list[PlacedImage]) -> Prompt:
    """Adds the rotary positions."""
    length = len(token_ids)
    if vision is None:
        return Prompt(token_ids, (), np.broadcast_to(np.arange(length, dtype=np.int32), (3, length)))
    starts = [(int(image.rows[0]), image.plan) for image in images]
    return Prompt(token_ids, tuple(images), vision.positions(length, starts))
