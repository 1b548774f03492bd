"""Rank 0 sends each step to the others, and all run it through the one decoder, adding up their products."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fastlook._models.decoder import Decoder, DeepFeatures
from fastlook._models.family import ImageEncoder, Vision
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear, Run, Step
from fastlook._parallel.group import Group, RankFailure
from fastlook._runtime.memory import MemoryPlan
from fastlook._runtime.runner import Runner


class _Header(NamedTuple):
    """The sizes of what follows it. No rows means the end."""

    rows: int = 0
    cache_pages: int = 0
    table_width: int = 0
    long_runs: int = 0
    deep_layers: int = 0
    deep_rows: int = 0
    wanted: int = -1  # for all


class _SummingOps:
    """A rank's operations, except that the products which join the residual stream are added over ranks."""

    def __init__(self, ops: Ops, group: Group) -> None:
        self._ops, self._group = ops, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> Tensor:
        part = self._ops.project_add(x, linear, residual.zero_() if self._group.rank else residual)
        self._group.add_up(part)
        return part

    feed_forward = Ops.feed_forward  # a fused one would go round `project_add`


def _summing(shard: Decoder, group: Group) -> Decoder:
    return replace(shard, ops=cast(Ops, _SummingOps(shard.ops, group)))


@dataclass(frozen=True, eq=False)
class _LeadingDecoder(Decoder):
    shard: Decoder
    group: Group

    def forward(
        self,
        hidden: Tensor,
        step: Step,
        cache: Sequence[Tensor],
        deep: DeepFeatures | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        try:
            _send(self.group, len(cache[0]), hidden, step, deep, wanted)
            hidden = _summing(self.shard, self.group).forward(hidden, step, cache, deep, wanted)
            self.group.settle()
        except Exception as error:
            reason = self.group.failure() or f"a rank died, or a step failed ({error})"
            self.group.lose(reason)
            raise RankFailure(reason) from error
        return hidden

    def distinct_layers(self) -> Decoder:
        """Each rank rehearses alone."""
        return self.shard.distinct_layers()


class LeadingRunner(Runner):
    """Replays no graphs, since every step must be sent."""

    def __init__(
        self,
        shard: Decoder,
        vision: Vision | None,
        encoder: ImageEncoder | None,
        plan: MemoryPlan,
        group: Group,
    ) -> None:
        super().__init__(_LeadingDecoder(**vars(shard), shard=shard, group=group), vision, encoder, plan)
        self._graphs = None
        self.runs_ahead = False


def _send(
    group: Group, pages: int, hidden: Tensor, step: Step, deep: DeepFeatures | None, wanted: Tensor | None
) -> None:
    header = _Header(len(hidden), pages, step.page_table.shape[1], len(step.long_runs))
    fields = torch.vstack((step.positions, step.slots, step.lengths, step.cached, step.tables))
    tensors = [hidden, fields, step.page_table]
    if deep is not None:
        header = header._replace(deep_layers=len(deep.features), deep_rows=len(deep.rows))
        tensors += [deep.rows.long(), deep.features]
    if wanted is not None:
        header = header._replace(wanted=len(wanted))
        tensors.append(wanted.long())
    group.broadcast_on_host(torch.tensor(header))
    if step.long_runs:
        group.broadcast_on_host(torch.tensor(step.long_runs))
    for tensor in tensors:
        group.broadcast(tensor.contiguous())


def dismiss(group: Group) -> None:
    group.broadcast_on_host(torch.tensor(_Header()))


def follow(runner: Runner, group: Group) -> None:
    """Runs the steps that rank 0 sends, until it is closed. Only the cache of `runner` holds any state."""
    decoder, ops = _summing(runner.decoder, group), runner.ops
    width = decoder.config.hidden_size

    def from_host(*shape: int) -> list[Any]:
        group.broadcast_on_host(tensor := torch.empty(shape, dtype=torch.int64))
        return tensor.tolist()

    def receive(dtype: torch.dtype, *shape: int) -> Tensor:
        group.broadcast(tensor := torch.empty(shape, dtype=dtype, device=ops.device))
        return tensor

    while (header := _Header(*from_host(len(_Header._fields)))).rows:
        if runner.cache.pages < header.cache_pages > runner.grow_cache(header.cache_pages):
            raise MemoryError(f"{ops.device} has no room for the cache.")
        runs = from_host(header.long_runs, len(Run._fields)) if header.long_runs else []
        hidden = receive(ops.dtype, header.rows, width)
        fields = receive(torch.int32, 7, header.rows)
        slots, lengths, cached, tables = fields[3:]
        page_table = receive(torch.int32, runner.plan.max_running, header.table_width)
        step = Step(fields[:3], slots, lengths, cached, tables, page_table, tuple(Run(*run) for run in runs))
        deep = None
        if header.deep_layers:
            rows = receive(torch.int64, header.deep_rows)
            deep = DeepFeatures(rows, receive(ops.dtype, header.deep_layers, header.deep_rows, width))
        wanted = receive(torch.int64, header.wanted) if header.wanted >= 0 else None
        decoder.forward(hidden, step, runner.cache.layers, deep, wanted)
