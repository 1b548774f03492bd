"""A request's input as the model reads it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastlook._media.picture import ImagePlan, Picture
from fastlook._models.family import Vision, plain_positions


@dataclass(frozen=True, eq=False)
class PlacedImage:
    picture: Picture
    plan: ImagePlan
    whole: slice  # of the prompt's tokens: all that stand for the image, with any labels and borders
    spans: list[slice]  # the `plan.tokens` of them that its features replace
    key: bytes  # digest of picture and plan: equal keys mean equal features

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(span.start, span.stop) for span in self.spans])

    def rows_before(self, place: int) -> int:
        return sum(min(place, span.stop) - span.start for span in self.spans if span.start < place)


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]  # placeholders already expanded
    images: tuple[PlacedImage, ...]
    positions: NDArray[np.int32]  # rotary positions [3, len(token_ids)]

    def text_ids(self) -> list[int]:
        """The tokens that no features replace."""
        ids, start = [], 0
        for image in self.images:
            for span in image.spans:
                ids += self.token_ids[start : span.start]
                start = span.stop
        return ids + self.token_ids[start:]


def place_image(vision: Vision, picture: Picture, plan: ImagePlan, token_ids: list[int]) -> PlacedImage:
    """Appends an image's tokens to `token_ids`."""
    start, spans = len(token_ids), []
    for token, repeats in vision.expand(plan):
        if token == vision.image_token_id:
            spans.append(slice(len(token_ids), len(token_ids) + repeats))
        token_ids += [token] * repeats
    key = hashlib.sha256(picture.digest + repr((picture.size, plan)).encode()).digest()
    return PlacedImage(picture, plan, slice(start, len(token_ids)), spans, key)


def assemble(vision: Vision | None, token_ids: list[int], images: list[PlacedImage]) -> Prompt:
    """Adds the rotary positions."""
    if vision is None:
        return Prompt(token_ids, (), plain_positions(len(token_ids)))
    starts = [(image.spans[0].start, image.plan) for image in images]
    return Prompt(token_ids, tuple(images), vision.positions(len(token_ids), starts))
