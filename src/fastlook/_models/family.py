"""What the engine needs to know about a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fastlook._checkpoint.weights import Weights
from fastlook._media.picture import ImagePlan
from fastlook._models.decoder import Decoder, DecoderConfig, Head
from fastlook._models.layers.loader import Loader
from fastlook._models.layers.per_layer import PerLayerEmbedding
from fastlook._models.video import Video
from fastlook._models.vision.pixels import PixelSettings
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear
from fastlook._quant.weight import Quantizer, Weight

T = TypeVar("T")
# Work that the engine can pause. It yields what each slice cost, in patches through the whole tower.
Sliced = Generator[float, None, T]
# uint8 pixels [height, width, 3] and their plans, to features [depth, plan.tokens, hidden] for each. Those at
# depth 0 replace the placeholders' embeddings, and those at depth d are added to the same rows after
# block d - 1. Nothing in it may wait for the device.
Encoder = Callable[[Sequence[tuple[np.ndarray, ImagePlan]]], Sliced[list[Tensor]]]


def finish(work: Sliced[T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value


def plain_positions(length: int) -> NDArray[np.int32]:
    return np.arange(length, dtype=np.int32)[None].repeat(3, 0)


class Vision(ABC):
    """How a family sees. Everything but `load` is host arithmetic that needs no weights."""

    placeholder: str  # the text that the chat template writes for one image
    image_token_id: int  # the token whose embedding a row of features replaces
    pixels: PixelSettings
    depth: int = 1
    token_patches: int = 1  # the tower's rows behind a token
    framed: str = ""  # the text that replaces `placeholder` before it is tokenized, if any
    blank_token: int = 0  # stands for a row of features, where a decoder looks at tokens again
    two_way_rows: int = 0  # the most rows of a picture, if they attend to one another both ways
    graph_tiles: int = 0  # the tower has a graph for each number of tiles up to this
    video: Video | None = None  # None for a family that was not trained on clips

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

    def shrink(self, ops: Ops, pixels: Tensor, plan: Any) -> Tensor:
        """The encoder's first step. Given the result in place of the picture, it makes the same features."""
        return pixels

    @abstractmethod
    def load(self, weights: Weights, ops: Ops) -> Encoder:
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
    overflows_float16: bool = False

    def body(self, weights: Weights) -> Weights:
        """The scope that holds `embed_tokens`, `layers` and `norm`."""
        return weights.find(*self.body_prefixes, holding="embed_tokens.weight")

    def load_encoder(self, weights: Weights, ops: Ops) -> Encoder | None:
        return self.vision.load(weights, ops) if self.vision else None

    def load_head(self, weights: Weights, ops: Ops, quantizer: Quantizer | None = None) -> Linear:
        shape = self.decoder.vocab_size, self.decoder.hidden_size
        if self.decoder.tied_head:
            head: Weight = self.body(weights).tensor("embed_tokens.weight", *shape)
        else:
            head = weights.find(*self.head_prefixes, holding="lm_head.weight").matrix(
                "lm_head.weight", *shape
            )
        return ops.prepare(
            weights.source.quantize(head, quantizer) if quantizer and isinstance(head, Tensor) else head
        )

    def load_decoders(
        self, loader: Loader, head: Linear | None = None, embedding_on_host: bool = False
    ) -> list[Decoder]:
        """They share one cache. A sequence says which of them reads each of its tokens."""
        config, weights = self.decoder, self.body(loader.weights)
        body, hidden = replace(loader, weights=weights, norm_offset=config.norm_offset), config.hidden_size
        parts: dict[str, Any] = {}
        if any(config.per_layer_shape):
            (vocab, width), blocks = config.per_layer_shape, len(config.blocks)
            sizes = vocab, hidden, blocks, width, config.norm_eps
            parts["per_layer"] = PerLayerEmbedding.load(body, *sizes, embedding_on_host)
        if not loader.rank:
            read = weights.pinned if embedding_on_host and (head or not config.tied_head) else weights.tensor
            parts["embedding"] = read("embed_tokens.weight", config.vocab_size, hidden)
            if head is None and config.tied_head:
                head = loader.ops.prepare(parts["embedding"])
            head = head or self.load_head(loader.weights, loader.ops)
            parts["head"] = Head(body.norm("norm", hidden, config.norm_eps), head, config.logit_cap)
        return [replace(config.load_blocks(body), **parts)]
