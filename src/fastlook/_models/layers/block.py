"""A decoder block: a mixer, which looks at other tokens, and a feed-forward part, which does not."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from fastlook._models.layers.attention import AttentionConfig, SelfAttention
from fastlook._models.layers.experts import Experts, ExpertsConfig
from fastlook._models.layers.gated_delta import GatedDeltaConfig, GatedDeltaNet
from fastlook._models.layers.loader import Loader
from fastlook._models.layers.mlp import MLP, MLPConfig
from fastlook._ops.reference import Ops
from fastlook._ops.types import Batch, Linear, LinearSpec, Norm


@dataclass(frozen=True)
class BlockConfig:
    mixer: AttentionConfig | GatedDeltaConfig
    ffn: MLPConfig | ExpertsConfig

    @property
    def parts(self) -> dict[str, Any]:
        """The fields that have `projections`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: part for name, part in values.items() if hasattr(part, "projections")}

    def load(self, loader: Loader, hidden: int, eps: float, group: int) -> "Block":
        norms = tuple(loader.norm(f"{name}_layernorm", hidden, eps) for name in ("input", "post_attention"))
        return Block(
            self.mixer.load(loader, hidden, eps, group), self.ffn.load(loader.under("mlp"), hidden), norms
        )


@dataclass(frozen=True, eq=False)
class Block:
    mixer: SelfAttention | GatedDeltaNet
    ffn: MLP | Experts
    norms: tuple[Norm, ...]  # before each

    @property
    def parts(self) -> list[Any]:
        return [part for part in vars(self).values() if hasattr(part, "linears")]

    @property
    def linears(self) -> list[Linear]:
        return [linear for part in self.parts for linear in part.linears]

    def __call__(
        self,
        ops: Ops,
        cache: Tensor,
        batch: Batch,
        wanted: Tensor | None,
        hidden: Tensor,
        table: Tensor,
        *inputs: Tensor,
    ) -> Tensor:
        """Overwrites `hidden`. Rows that are not `wanted` stop once they are in the cache."""
        return self.finish_rows(
            ops, [hidden, self.mixer(ops, hidden, self.norms[0], table, cache, batch), *inputs], wanted
        )

    def finish_rows(self, ops: Ops, rows: list[Tensor], wanted: Tensor | None) -> Tensor:
        if wanted is not None:
            ops = ops.adapting(None if ops.adapters is None else ops.adapters[wanted])
            rows[:] = [each[wanted] for each in rows]
        return self.finish(ops, rows) if len(rows[0]) else rows[0]

    def finish(self, ops: Ops, rows: list[Tensor]) -> Tensor:
        """The residual rule. It takes the mixer's rows out of the list, so that their memory is freed."""
        hidden = all_reduce(
            ops, ops.linear(rows.pop(), self.mixer.output, LinearSpec(residual=_once(ops, rows[0])))
        )
        return all_reduce(ops, self.ffn(ops, hidden, self.norms[1], _once(ops, hidden)))


def _once(ops: Ops, residual: Tensor) -> Tensor:
    """The ranks' results are added up, so only the first adds the residual."""
    return torch.zeros_like(residual) if ops.group and ops.group.rank else residual


def all_reduce(ops: Ops, part: Tensor) -> Tensor:
    return ops.group.all_reduce(part) if ops.group else part
