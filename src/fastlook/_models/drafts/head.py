"""What the engine needs to know about a kind of draft head."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError
from fastlook._models.decoder import Decoder, DecoderConfig
from fastlook._models.family import Family
from fastlook._models.layers.cache_specs import CacheSpec, Reach
from fastlook._models.layers.loader import Loader
from fastlook._ops.types import Batch, Linear
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme

_LARGE_VOCABULARY = 32768  # whose output head is worth a copy in int4


class Cursor(NamedTuple):
    """Each sequence's last accepted row, with the token that it drew."""

    batch: Batch
    tokens: Tensor
    advance: Callable[[Batch, int], None]  # moves each run of so many rows on, by 1, 2 and so on


class DraftHead(ABC):
    """Its blocks keep their keys in the model's pages, so prefix hits and rollbacks need nothing more."""

    taps: tuple[int, ...]  # the model's blocks whose inputs it reads; one past the last for that one's output
    absorbs = True  # whether it must see every row, or else only those that draw a token
    reads_tokens = True  # whether `absorb` takes each row's next token
    reads_features = True  # whether those of a picture are its features, or else its placeholder
    draft_tokens = 3  # unless the user says
    block_rows = 1  # of one pass that drafts

    def __init__(self, name: str, source: WeightSource, config: DecoderConfig, family: Family) -> None:
        self.name, self.source, self.config, self.family = name, source, config, family

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(block.mixer.cache for block in self.config.blocks[: self.config.caching_blocks])

    def weight_bytes(self, itemsize: int, scheme: Scheme | None) -> int:
        """With room for its projections, for an output head, and to unpack a matrix."""
        config, width = self.config, self.family.decoder.hidden_size
        head = Scheme("int4").matrix_bytes(config.vocab_size, config.hidden_size)
        unpacked = max(map(math.prod, config.matrices)) if scheme else 0
        return (
            config.packed_bytes(itemsize, scheme)
            + head
            + ((len(self.taps) + 2) * width**2 + unpacked) * itemsize
        )

    @abstractmethod
    def load(self, loader: Loader, model: Loader) -> None:
        """Each is at the root of its checkpoint."""

    @abstractmethod
    def absorb(
        self,
        model: Decoder,
        states: Tensor,
        following: Tensor,
        batch: Batch,
        cache: Sequence[Tensor],
        wanted: Tensor | None,
    ) -> Tensor:
        """Takes a step's tapped states and its next tokens' embeddings. Returns the `wanted` rows' own."""

    @abstractmethod
    def draft(
        self,
        model: Decoder,
        state: Tensor,
        cursor: Cursor,
        cache: Sequence[Tensor],
        choose: Callable[[Tensor], Tensor],
        count: int,
    ) -> list[Tensor]:
        """`cache` has the model's layers, then the head's. `choose` draws the next draft from its logits."""

    @property
    def _reaches(self) -> tuple[Reach, ...]:
        return replace(self.family.decoder, draft_caches=self.caches).reaches

    def _load_blocks(self, loader: Loader, first: int = 0) -> Decoder:
        return self.config.load_blocks(loader, self._reaches, first)

    def _load_output(self, model: Loader) -> Linear:
        """The model's own. Rounding it can change a draft, but no answer."""
        is_large = self.family.decoder.vocab_size >= _LARGE_VOCABULARY
        return self.family.load_head(
            model.weights, model.ops, make_quantizer(Scheme("int4")) if is_large else None
        )

    def _require(self, what: str, theirs: object, ours: object) -> None:
        if theirs != ours:
            raise LoadError(
                f"{self.name} was trained for another model: it expects {what} {theirs}, and this one has "
                f"{ours}. Choose a drafter that was made for this model."
            )


class ChainedHead(DraftHead):
    """One that drafts a token at a time, each from its own state after the one before."""

    @abstractmethod
    def step(
        self, state: Tensor, following: Tensor, batch: Batch, cache: Sequence[Tensor], wanted: Tensor | None
    ) -> Tensor: ...

    @abstractmethod
    def logits(self, state: Tensor) -> Tensor: ...

    def draft(
        self,
        model: Decoder,
        state: Tensor,
        cursor: Cursor,
        cache: Sequence[Tensor],
        choose: Callable[[Tensor], Tensor],
        count: int,
    ) -> list[Tensor]:
        drafts = [choose(self.logits(state))]
        while len(drafts) < count:
            cursor.advance(cursor.batch, 1)
            state = self.step(state, model.embed(drafts[-1], drafts[-1]), cursor.batch, cache, None)
            drafts.append(choose(self.logits(state)))
        return drafts
