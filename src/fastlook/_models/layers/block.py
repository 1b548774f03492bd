"""A decoder block: a mixer, which looks at other tokens, and a feed-forward part, which does not."""

from dataclasses import dataclass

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

    def load(self, loader: Loader, hidden: int, eps: float, group: int) -> "Block":
        loader.on_block()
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
    def linears(self) -> tuple[Linear, ...]:
        return *self.mixer.linears, *self.ffn.linears

    def __call__(
        self, ops: Ops, hidden: Tensor, table: Tensor, cache: Tensor, batch: Batch, wanted: Tensor | None
    ) -> Tensor:
        """Overwrites `hidden`. Rows that are not `wanted` stop once they are in the cache."""
        mixed = self.mixer(ops, hidden, self.norms[0], table, cache, batch)
        if wanted is not None:
            hidden, mixed = hidden[wanted], mixed[wanted]
            if not len(wanted):
                return hidden
        hidden = _all_reduce(
            ops, ops.linear(mixed, self.mixer.output, LinearSpec(residual=_once(ops, hidden)))
        )
        del mixed
        return _all_reduce(ops, self.ffn(ops, hidden, self.norms[1], _once(ops, hidden)))


def _once(ops: Ops, residual: Tensor) -> Tensor:
    """The ranks' results are added up, so only the first adds the residual."""
    return torch.zeros_like(residual) if ops.group and ops.group.rank else residual


def _all_reduce(ops: Ops, part: Tensor) -> Tensor:
    return ops.group.all_reduce(part) if ops.group else part
