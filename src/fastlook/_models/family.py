"""What the engine needs to know about a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fastlook._checkpoint.weights import Weights
from fastlook._media.picture import ImagePlan
from fastlook._models.decoder_config import DecoderConfig
from fastlook._ops.reference import Ops


class ImageEncoder(Protocol):
    def __call__(self, pixels: Tensor, plan: ImagePlan) -> Tensor:
        """uint8 [height, width, 3], on the host or the device, to features [depth, plan.tokens, hidden].

        Features at depth 0 replace the placeholders' embeddings. Those at depth d are added to the
        same rows after decoder layer d - 1. Nothing here may wait for the device.
        """


def plain_positions(length: int) -> NDArray[np.int32]:
    return np.arange(length, dtype=np.int32)[None].repeat(3, 0)


class Vision(ABC):
    """How a family sees. Everything but `load` is host arithmetic that needs no weights."""

    placeholder: str  # the text that the chat template writes for one image
    image_token_id: int  # the token whose embedding a row of features replaces
    depth: int = 1

    @abstractmethod
    def plan(self, width: int, height: int, max_tokens: int | None, images: int) -> ImagePlan:
        """The most detailed plan within `max_tokens`, or else the smallest. `images` counts the prompt's."""

    def expand(self, plan: ImagePlan) -> Sequence[tuple[int, int]]:
        """What replaces one image token, as ids and their repeats. `plan.tokens` are `image_token_id`."""
        return [(self.image_token_id, plan.tokens)]

    def positions(self, length: int, images: Sequence[tuple[int, ImagePlan]]) -> NDArray[np.int32]:
        """Rotary positions [3, length], given each image's first feature row and plan.

        Generated tokens count on from the largest position here.
        """
        return plain_positions(length)

    @abstractmethod
    def load(self, weights: Weights, ops: Ops) -> ImageEncoder:
        """Reads the tower and projector from the checkpoint's root."""

    @abstractmethod
    def weight_bytes(self, itemsize: int) -> int:
        """The device memory that `load` keeps."""

    @abstractmethod
    def working_bytes(self, max_tokens: int, itemsize: int) -> int:
        """The most temporary device memory that encoding one image of up to `max_tokens` needs."""


@dataclass(frozen=True, eq=False)
class Family:
    """One checkpoint's architecture. Prefixes list the published checkpoints' spelling first."""

    decoder: DecoderConfig
    vision: Vision | None
    body_prefixes: tuple[str, ...]
    head_prefixes: tuple[str, ...] = ("",)

    def decoder_weights(self, weights: Weights) -> tuple[Weights, Weights]:
        """The scope that holds `embed_tokens`, `layers` and `norm`, and the one that holds `lm_head`."""
        return (
            weights.find(*self.body_prefixes, holding="embed_tokens.weight"),
            weights.find(*self.head_prefixes, holding="lm_head.weight"),
        )
