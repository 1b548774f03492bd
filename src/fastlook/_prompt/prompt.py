"""A request's input as the model reads it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastlook._media.picture import ImagePlan, Picture
from fastlook._models.family import Family, Vision, plain_positions


@dataclass(frozen=True, eq=False)
class MediaItem:
    """A picture, a group of a clip's frames, or other input that an encoder turns into rows of the prompt."""

    data: np.ndarray  # what the encoder reads
    plan: ImagePlan
    whole: slice  # of the prompt's tokens: all that stand for it, with any labels and borders
    spans: list[slice]  # the `plan.tokens` of them that its features replace
    key: bytes  # digest of data and plan: equal keys mean equal features
    cost: int  # of encoding it, in patches

    @property
    def start(self) -> int:
        return self.spans[0].start

    @cached_property
    def stop(self) -> int:
        return self.spans[-1].stop

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(span.start, span.stop) for span in self.spans])

    def rows_before(self, place: int) -> int:
        return sum(min(place, span.stop) - span.start for span in self.spans if span.start < place)


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]  # placeholders already expanded
    media: tuple[MediaItem, ...]
    positions: NDArray[np.int32]  # rotary positions [3, len(token_ids)]
    two_way: bool = False  # see `Vision`
    blank_token: int = 0

    def text_ids(self) -> list[int]:
        """The tokens that no features replace."""
        ids, start = [], 0
        for image in self.media:
            for span in image.spans:
                ids += self.token_ids[start : span.start]
                start = span.stop
        return ids + self.token_ids[start:]


def place_image(vision: Vision, picture: Picture, plan: ImagePlan, token_ids: list[int]) -> MediaItem:
    """Appends an image's tokens to `token_ids`."""
    start, spans = len(token_ids), []
    for token, repeats in vision.expand(plan):
        if token == vision.image_token_id:
            spans.append(slice(len(token_ids), len(token_ids) + repeats))
        token_ids += [token] * repeats
    key = hashlib.sha256(picture.digest + repr((picture.size, plan)).encode()).digest()
    return MediaItem(
        picture.pixels, plan, slice(start, len(token_ids)), spans, key, plan.tokens * vision.token_patches
    )


def assemble(vision: Vision | None, token_ids: list[int], images: list[MediaItem]) -> Prompt:
    """Adds the rotary positions."""
    if vision is None:
        return Prompt(token_ids, (), plain_positions(len(token_ids)))
    starts = [(image.start, image.plan) for image in images]
    positions = vision.positions(len(token_ids), starts)
    return Prompt(token_ids, tuple(images), positions, vision.two_way_rows > 0, vision.blank_token)


def translate(prompt: Prompt, reader: Family) -> Prompt:
    """As another model with the same vocabulary reads it: with pictures of no more tokens, or with none."""
    ids: list[int] = []
    images, copied = [], 0
    for item in prompt.media:
        ids += prompt.token_ids[copied : item.whole.start]
        copied = item.whole.stop
        if reader.vision:
            picture, plan, video = Picture(item.data, item.key), item.plan, reader.vision.video
            if not (item.data.ndim == 4 and video and video.reads(item.data, plan)):
                picture = Picture(item.data[0] if item.data.ndim == 4 else item.data, item.key)
                plan = reader.vision.plan(*picture.size, plan.tokens, len(prompt.media))
            images.append(place_image(reader.vision, picture, plan, ids))
    ids += prompt.token_ids[copied:]
    return assemble(
        reader.vision, [token if token < reader.decoder.vocab_size else 0 for token in ids], images
    )
