"""Reads a decoder's parts one matrix at a time, so a model that is quantized or sharded is never whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastlook._checkpoint.sources import StoredSource
from fastlook._checkpoint.unmerged import Adapter
from fastlook._checkpoint.weights import Weights
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear, LowRank, Norm
from fastlook._quant.concat import stack_rows
from fastlook._quant.shards import take_columns, take_rows
from fastlook._quant.weight import Quantizer, Weight


class Projection(NamedTuple):
    """Stored layers that read one input and are multiplied as one. The sizes are one rank's."""

    parts: dict[str, int]  # the rows of each, by name
    columns: int
    bias: bool = False
    all_reduced: bool = False  # ranks hold some of its columns and add up; otherwise they hold some rows
    sections: Mapping[
        str, tuple[int, ...]
    ] = {}  # of parts that stack several things, each of which is sharded
    orders: Mapping[str, Tensor] = {}  # of parts, with no bias, whose rows are used in another order

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.parts.values()), self.columns


def padded_rank(rank: int) -> int:
    """Tensor cores take 16 at a time."""
    return -(-rank // 16) * 16


@dataclass(frozen=True)
class Loader:
    weights: Weights
    ops: Ops
    quantizer: Quantizer | None = None
    rank: int = 0
    ranks: int = 1
    keep: Callable[[Linear], Linear] = lambda linear: linear  # moves a linear to where it will stay
    prepared: Mapping[str, Linear] = field(default_factory=dict)  # each by the path of its first part
    on_block: Callable[[], object] = lambda: None
    stored_packed: bool = False  # whether the checkpoint holds quantized matrices
    norm_offset: float = 0
    adapters: Sequence[Adapter] = ()  # that stay unmerged

    @property
    def is_packed(self) -> bool:
        return self.stored_packed or self.quantizer is not None

    @property
    def unsharded(self) -> "Loader":
        return replace(self, rank=0, ranks=1)

    def under(self, name: str) -> "Loader":
        return replace(self, weights=self.weights.under(name))

    def norm(self, name: str, width: int, eps: float) -> Norm:
        weight = self.weights.tensor(f"{name}.weight", width)
        return Norm(weight + self.norm_offset if self.norm_offset else weight, eps)

    def own_rows(self, name: str, sections: tuple[int, ...], *shape: int) -> Tensor:
        whole = self.weights.tensor(name, sum(sections) * self.ranks, *shape)
        return torch.cat([whole[span] for span in self._spans(sections)])

    def linear(self, projection: Projection) -> Linear:
        if found := self.prepared.get(self.weights.prefix + next(iter(projection.parts))):
            return found
        parts = projection.parts.items()
        matrices = {name: self._matrix(f"{name}.weight", rows, projection) for name, rows in parts}
        for name, order in projection.orders.items():  # after quantizing, so that what is saved is as stored
            matrices[name] = take_rows(matrices[name], order, self.weights.device, self.weights.dtype)
        weight = stack_rows(list(matrices.values()))
        del matrices
        biases = [self._bias(f"{name}.bias", rows, projection) for name, rows in parts if projection.bias]
        linear = self.keep(self.ops.prepare(weight, torch.cat(biases) if biases else None))
        return replace(linear, low_rank=self._low_rank(projection)) if self.adapters else linear

    def _low_rank(self, projection: Projection) -> LowRank | None:
        found = {
            (number, at): factors
            for number, adapter in enumerate(self.adapters)
            for at, name in enumerate(projection.parts)
            if (factors := self._factors(adapter, name, projection))
        }
        if not found:
            return None
        rank, parts = padded_rank(max(len(down) for _, down in found.values())), (*projection.parts.values(),)
        count, device, dtype = len(self.adapters), self.weights.device, self.weights.dtype
        downs = torch.zeros(count, len(parts) * rank, projection.columns, device=device, dtype=dtype)
        ups = torch.zeros(count, sum(parts), rank, device=device, dtype=dtype)
        for (number, at), (up, down) in found.items():
            downs[number, at * rank :][: len(down)] = down
            ups[number, sum(parts[:at]) :][: len(up), : len(down)] = up
        return LowRank(downs, ups, parts)

    def _factors(self, adapter: Adapter, name: str, projection: Projection) -> tuple[Tensor, Tensor] | None:
        """One rank's share: the columns of down that it reads, or the rows of up that it writes."""
        rows, columns, path = projection.parts[name], projection.columns, self.weights.prefix + name
        shape = (rows, columns * self.ranks) if projection.all_reduced else (rows * self.ranks, columns)
        if (factors := adapter.factors(f"{path}.weight", shape)) is None:
            return None
        up, down = factors
        if projection.all_reduced:
            return up, down[:, self._spans((columns,))[0]]
        return torch.cat([up[span] for span in self._spans(projection.sections.get(name, (rows,)))]), down

    def _bias(self, name: str, rows: int, projection: Projection) -> Tensor:
        if projection.all_reduced:  # it must enter the sum once
            return self.weights.tensor(name, rows) * (self.rank == 0)
        return self.own_rows(name, (rows,))

    def _matrix(self, name: str, rows: int, projection: Projection) -> Weight:
        columns, place = projection.columns, (self.weights.device, self.weights.dtype)
        if self.ranks == 1:
            return self._quantized(self.weights.matrix(name, rows, columns))
        if not projection.all_reduced:
            whole = self._mapped(name, rows * self.ranks, columns)
            spans = self._spans(projection.sections.get(name.removesuffix(".weight"), (rows,)))
            return self._quantized(stack_rows([take_rows(whole, span, *place) for span in spans]))
        # A scale may span several ranks' columns, so whole rows are quantized, as one process would.
        whole = self._quantized(self._mapped(name, rows, columns * self.ranks))
        return take_columns(self.weights.prefix + name, whole, self._spans((columns,))[0], *place)

    def _spans(self, sections: tuple[int, ...]) -> list[slice]:
        starts = (sum(sections[:at]) * self.ranks + self.rank * size for at, size in enumerate(sections))
        return [slice(start, start + size) for start, size in zip(starts, sections, strict=True)]

    def _mapped(self, name: str, rows: int, columns: int) -> Weight:
        """A plain matrix stays in its mapped file, so that only the shard is copied."""
        if isinstance(source := self.weights.source, StoredSource):
            stored = source.stored(self.weights.prefix + name)
            if stored.shape == (rows, columns) and stored.is_floating_point() and stored.element_size() > 1:
                return stored
        return self.weights.matrix(name, rows, columns)

    def _quantized(self, weight: Weight) -> Weight:
        if self.quantizer is None or not isinstance(weight, Tensor):
            return weight
        return self.weights.source.quantize(
            weight.to(self.weights.device, self.weights.dtype), self.quantizer
        )
