"""A gated feed-forward part."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fastlook._models.layers.loader import Loader, Projection
from fastlook._ops.reference import Ops
from fastlook._ops.types import Activation, Linear, LinearSpec, Norm


@dataclass(frozen=True)
class MLPConfig:
    width: int
    activation: Activation = "silu"
    bias: bool = False

    sharded: ClassVar = {"width": "MLP width of {}"}

    def projections(self, hidden: int) -> tuple[Projection, ...]:
        return (
            Projection({"gate_proj": self.width, "up_proj": self.width}, hidden, self.bias),
            Projection({"down_proj": hidden}, self.width, self.bias, all_reduced=True),
        )

    def load(self, loader: Loader, hidden: int) -> "MLP":
        return MLP(self.activation, *map(loader.linear, self.projections(hidden)))


@dataclass(frozen=True, eq=False)
class MLP:
    activation: Activation
    gate_up: Linear
    down: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate_up, self.down

    def __call__(self, ops: Ops, hidden: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        return ops.mlp(hidden, self.gate_up, self.down, LinearSpec(norm, self.activation), residual)
