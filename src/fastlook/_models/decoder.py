"""The one decoder: an embedding, blocks and a head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastlook._errors import InputError
from fastlook._kernels.packing import Format
from fastlook._models.layers.attention import AttentionConfig
from fastlook._models.layers.block import Block, BlockConfig
from fastlook._models.layers.cache_specs import CacheSpec, Reach
from fastlook._models.layers.experts import Experts, ExpertsConfig
from fastlook._models.layers.loader import Loader
from fastlook._models.layers.per_layer import PerLayerEmbedding
from fastlook._ops.reference import Ops
from fastlook._ops.types import TOKENS, Batch, Linear, LinearSpec, Norm
from fastlook._quant.scheme import Scheme


@dataclass(frozen=True)
class DecoderConfig:
    """Free of any checkpoint's spelling."""

    vocab_size: int
    hidden_size: int
    blocks: tuple[BlockConfig, ...]
    norm_eps: float
    max_positions: int
    tied_head: bool = False
    norm_offset: float = 0  # added to the norms' weights
    embedding_scale: float = 1
    per_layer_shape: tuple[int, int] = (0, 0)  # the tokens that have per-layer embeddings, and their width
    logit_cap: float | None = None
    draft_caches: tuple[CacheSpec, ...] = ()  # those of a draft head, which share the model's pages

    @cached_property
    def parts(self) -> list[Any]:
        return [part for block in self.blocks for part in block.parts.values()]

    @cached_property
    def caching_blocks(self) -> int:
        """Those that write to a cache, which come first."""
        return sum(not block.mixer.shares_cache for block in self.blocks)

    @cached_property
    def caches(self) -> tuple[CacheSpec, ...]:
        """Those that take memory."""
        return *(block.mixer.cache for block in self.blocks[: self.caching_blocks]), *self.draft_caches

    @cached_property
    def reaches(self) -> tuple[Reach, ...]:
        """That of each cache group."""
        return tuple(
            dict.fromkeys(
                spec.reach for spec in (*(block.mixer.cache for block in self.blocks), *self.draft_caches)
            )
        )

    @property
    def is_recurrent(self) -> bool:
        return any(reach.sparse for reach in self.reaches)

    @cached_property
    def matrices(self) -> list[tuple[int, int]]:
        return [projection.shape for part in self.parts for projection in part.projections(self.hidden_size)]

    @cached_property
    def experts(self) -> list[ExpertsConfig]:
        return [part for part in self.parts if isinstance(part, ExpertsConfig)]

    @property
    def widths(self) -> list[int]:
        """Those that kernels need to be aligned, the hidden size first."""
        return [
            self.hidden_size,
            *(n for _, n in self.matrices),
            *(each.width for each in self.experts),
            *(block.mixer.head_dim for block in self.blocks),
        ]

    def packed_bytes(self, itemsize: int, scheme: Scheme | None) -> int:
        """The size of every block's matrices."""
        stacks = [stack.shape for each in self.experts for stack in each.stacks(self.hidden_size)]
        routers = sum(each.router_rows for each in self.experts) * self.hidden_size * itemsize
        if scheme is None:
            return routers + sum(map(math.prod, self.matrices + stacks)) * itemsize
        step = Format[scheme.kind.upper()].step_columns  # a GPU's kernels pad each row to whole steps
        return routers + sum(scheme.matrix_bytes(n, -(-k // step) * step) for n, k in self.matrices + stacks)

    def page_bytes(self, itemsize: int) -> list[int]:
        """By cache group, over all of its blocks."""
        sizes = [0] * len(self.reaches)
        for spec in self.caches:
            sizes[self.reaches.index(spec.reach)] += math.prod(spec.page_shape) * (
                spec.dtype.itemsize if spec.dtype else itemsize
            )
        return sizes

    def with_fp8_cache(self) -> "DecoderConfig":
        """Recurrent states stay as they are."""
        blocks = (
            replace(block, mixer=replace(block.mixer, fp8_cache=True))
            if isinstance(block.mixer, AttentionConfig)
            else block
            for block in self.blocks
        )
        return replace(self, blocks=tuple(blocks))

    def shard(self, ranks: int) -> "DecoderConfig":
        """One rank's share is a narrower decoder."""
        sizes = {
            text.format(n := getattr(part, name)): n
            for part in self.parts
            for name, text in part.sharded.items()
        }
        if (common := math.gcd(*sizes.values())) % ranks:
            fitting = ", ".join(str(count) for count in range(1, common + 1) if common % count == 0)
            raise InputError(
                f"tensor_parallel={ranks} must divide this model's {', '.join(sizes)}. These do: {fitting}.",
                "tensor_parallel",
            )

        def narrow(part: Any) -> Any:
            return replace(part, **{name: getattr(part, name) // ranks for name in part.sharded})

        blocks = (
            replace(block, **{key: narrow(part) for key, part in block.parts.items()})
            for block in self.blocks
        )
        return replace(self, blocks=tuple(blocks))

    def load_blocks(self, body: Loader, reaches: Sequence[Reach] = (), first: int = 0) -> "Decoder":
        """A decoder with neither end. It may be part of a model with `reaches`, from layer `first` on."""
        body, blocks = replace(body, norm_offset=self.norm_offset), []
        for index, block in enumerate(self.blocks, first):
            body.on_block()
            group = (reaches or self.reaches).index(block.mixer.cache.reach)
            blocks.append(block.load(body.under(f"layers.{index}"), self.hidden_size, self.norm_eps, group))
        rotaries = list(dict.fromkeys(filter(None, (block.mixer.rotary for block in self.blocks))))
        on_device = [each.on(body.weights.device) for each in rotaries]
        return Decoder(
            self,
            body.ops,
            blocks,
            on_device,
            [rotaries.index(block.mixer.rotary) if block.mixer.rotary else -1 for block in self.blocks],
        )


class DeepFeatures(NamedTuple):
    """Image features that are added after each of the first blocks."""

    rows: Tensor  # [n]
    features: Tensor  # [blocks, n, hidden]


class Head(NamedTuple):
    norm: Norm
    linear: Linear
    cap: float | None = None


@dataclass(frozen=True, eq=False)
class Decoder:
    config: DecoderConfig
    ops: Ops
    blocks: list[Block]
    rotaries: list[tuple[Tensor, Tensor, float]]  # as `Ops.rotary_table` takes them
    rotary_of: list[int]  # by block; -1 for none
    embedding: Tensor = torch.empty(0)  # only rank 0 has the two ends  # noqa: RUF009
    head: Head | None = None
    per_layer: PerLayerEmbedding | None = None

    def embed(self, tokens: Tensor, sampled: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ops.embed(tokens, sampled, self.embedding, out, self._embedding_scale)

    @cached_property
    def _embedding_scale(self) -> float:
        """Rounded as it was in training."""
        return torch.tensor(self.config.embedding_scale, dtype=self.ops.dtype).item()

    def forward(
        self,
        hidden: Tensor,
        batch: Batch,
        cache: Sequence[Tensor],
        deep: DeepFeatures | None = None,
        wanted: Tensor | None = None,
        only: Sequence[int] | None = None,
        per_layer: Tensor | None = None,
        taps: dict[int, Tensor] | None = None,
    ) -> Tensor:
        """Runs the blocks, or `only` some, over embeddings that it overwrites. Returns the `wanted` rows.

        Each entry of `taps` gets the input of that block.
        """
        ops, last_caching = self.ops.adapting(batch.adapters), self.config.caching_blocks - 1
        tables = [ops.rotary_table(batch.positions, *rotary) for rotary in self.rotaries] + [hidden[:, :0]]
        if per_layer is None and self.per_layer:
            per_layer = self.per_layer(ops, batch.fields[TOKENS], hidden)
        for index in only or range(len(self.blocks)):
            if deep is not None and 0 < index <= len(deep.features):
                hidden.index_add_(0, deep.rows, deep.features[index - 1])
            if taps and index in taps:
                taps[index] = hidden.clone()
            rows = hidden, tables[self.rotary_of[index]], *(() if per_layer is None else (per_layer[index],))
            kept = wanted if index == last_caching else None
            hidden = ops.run_block(self.blocks[index], cache[index], batch, kept, *rows)
            if kept is not None and index + 1 < len(self.blocks):  # later blocks need no other row
                if not len(kept):
                    break
                batch, tables = batch.select(kept), [table[kept] for table in tables]
                per_layer = None if per_layer is None else per_layer[:, kept]
                ops = ops.adapting(batch.adapters)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head
        return self.ops.run(_logits, self.ops, hidden, self.head)

    def distinct_blocks(self) -> list[int]:
        """One of each kind, which is enough to meet every kernel that the decoder needs."""
        layouts = (tuple(linear.layout for linear in block.linears) for block in self.blocks)
        return list(
            {kind: at for at, kind in enumerate(zip(self.config.blocks, layouts, strict=True))}.values()
        )

    @property
    def weight_bytes(self) -> int:
        """What one token reads."""
        ends = self.head and self.head.linear, self.per_layer and self.per_layer.projection
        linears = [linear for block in self.blocks for linear in block.linears] + [x for x in ends if x]
        parts = (part for block in self.blocks for part in block.parts)
        return sum(x.nbytes for x in linears) - sum(x.idle_bytes for x in parts if isinstance(x, Experts))

    def cache_bytes_read(self, tokens: int) -> int:
        """By one row that follows so many."""
        return sum(block.mixer.bytes_read(tokens, self.ops.dtype.itemsize) for block in self.config.blocks)


def _logits(ops: Ops, hidden: Tensor, head: Head) -> Tensor:
    logits = ops.linear(hidden, head.linear, LinearSpec(head.norm, logits=True))
    return ops.cap_logits(logits, head.cap) if head.cap else logits
