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
from fastlook._models.layers.block import Block, BlockConfig
from fastlook._models.layers.cache_specs import Reach
from fastlook._models.layers.experts import Experts, ExpertsConfig
from fastlook._models.layers.gated_delta import GatedDeltaNet
from fastlook._models.layers.loader import Loader
from fastlook._ops.reference import Ops
from fastlook._ops.types import PAGE_SIZE, Batch, Linear, LinearSpec, Norm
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

    @cached_property
    def reaches(self) -> tuple[Reach, ...]:
        """That of each cache group."""
        return tuple(dict.fromkeys(block.mixer.cache.reach for block in self.blocks))

    @cached_property
    def groups(self) -> tuple[int, ...]:
        """Each block's cache group."""
        return tuple(self.reaches.index(block.mixer.cache.reach) for block in self.blocks)

    @property
    def is_recurrent(self) -> bool:
        return any(reach.sparse for reach in self.reaches)

    @cached_property
    def matrices(self) -> list[tuple[int, int]]:
        parts: list[Any] = [part for block in self.blocks for part in (block.mixer, block.ffn)]
        return [projection.shape for part in parts for projection in part.projections(self.hidden_size)]

    @cached_property
    def experts(self) -> list[ExpertsConfig]:
        return [block.ffn for block in self.blocks if isinstance(block.ffn, ExpertsConfig)]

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
        for block, group in zip(self.blocks, self.groups, strict=True):
            spec = block.mixer.cache
            sizes[group] += math.prod(spec.page_shape) * (spec.dtype.itemsize if spec.dtype else itemsize)
        return sizes

    def shard(self, ranks: int) -> "DecoderConfig":
        """One rank's share is a narrower decoder."""
        parts: list[Any] = [part for block in self.blocks for part in (block.mixer, block.ffn)]
        sizes = {
            text.format(n := getattr(part, name)): n for part in parts for name, text in part.sharded.items()
        }
        if (common := math.gcd(*sizes.values())) % ranks:
            fitting = ", ".join(str(count) for count in range(1, common + 1) if common % count == 0)
            raise InputError(
                f"tensor_parallel={ranks} must divide this model's {', '.join(sizes)}. These do: {fitting}.",
                "tensor_parallel",
            )

        def narrow(part: Any) -> Any:
            return replace(part, **{name: getattr(part, name) // ranks for name in part.sharded})

        blocks = (replace(block, mixer=narrow(block.mixer), ffn=narrow(block.ffn)) for block in self.blocks)
        return replace(self, blocks=tuple(blocks))

    def load_blocks(self, body: Loader) -> "Decoder":
        """A decoder with neither end."""
        body = replace(body, norm_offset=self.norm_offset)
        blocks = [
            block.load(body.under(f"layers.{index}"), self.hidden_size, self.norm_eps, group)
            for index, (block, group) in enumerate(zip(self.blocks, self.groups, strict=True))
        ]
        rotaries, device = (
            list(dict.fromkeys(filter(None, (block.mixer.rotary for block in self.blocks)))),
            body.weights.device,
        )
        on_device = [
            (
                torch.tensor(each.frequencies, dtype=torch.float32, device=device),
                torch.tensor(each.axes, device=device).int(),
                each.gain,
            )
            for each in rotaries
        ]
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


@dataclass(frozen=True, eq=False)
class Decoder:
    config: DecoderConfig
    ops: Ops
    blocks: list[Block]
    rotaries: list[tuple[Tensor, Tensor, float]]  # as `Ops.rotary_table` takes them
    rotary_of: list[int]  # by block; -1 for none
    embedding: Tensor = torch.empty(0)  # only rank 0 has the two ends  # noqa: RUF009
    head: Head | None = None

    def forward(
        self,
        hidden: Tensor,
        batch: Batch,
        cache: Sequence[Tensor],
        deep: DeepFeatures | None = None,
        wanted: Tensor | None = None,
        only: Sequence[int] | None = None,
    ) -> Tensor:
        """Runs the blocks, or `only` some, over embeddings that it overwrites. Returns the `wanted` rows."""
        tables = [self.ops.rotary_table(batch.positions, *rotary) for rotary in self.rotaries] + [
            hidden[:, :0]
        ]
        for index in only or range(len(self.blocks)):
            if deep is not None and 0 < index <= len(deep.features):
                hidden.index_add_(0, deep.rows, deep.features[index - 1])
            inputs = hidden, tables[self.rotary_of[index]], cache[index], batch
            hidden = self.ops.run_block(
                self.blocks[index], *inputs, wanted if index == len(self.blocks) - 1 else None
            )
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
        head = self.head.linear.nbytes if self.head else 0
        idle = sum(block.ffn.idle_bytes for block in self.blocks if isinstance(block.ffn, Experts))
        return sum(linear.nbytes for block in self.blocks for linear in block.linears) - idle + head

    def cache_bytes_read(self, tokens: int) -> int:
        """By one row that follows so many."""
        groups = zip(self.config.reaches, self.config.page_bytes(self.ops.dtype.itemsize), strict=True)
        read = sum(
            min(window or tokens, tokens) * page // PAGE_SIZE
            for (window, sparse), page in groups
            if not sparse
        )
        deltas = (block.mixer.delta for block in self.blocks if isinstance(block.mixer, GatedDeltaNet))
        return read + sum(4 * delta.heads * delta.head_dim**2 for delta in deltas)


def _logits(ops: Ops, hidden: Tensor, head: Head) -> Tensor:
    return ops.linear(hidden, head.linear, LinearSpec(head.norm, logits=True))
