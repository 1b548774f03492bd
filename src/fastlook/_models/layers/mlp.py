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
    joined: bool = False  # whether the gate and up matrices are stored as one

    sharded: ClassVar = {"width": "MLP width of {}"}

    def projections(self, hidden: int) -> tuple[Projection, ...]:
        parts = (
            {"gate_up_proj": 2 * self.width}
            if self.joined
            else {"gate_proj": self.width, "up_proj": self.width}
        )
        return (
            Projection(parts, hidden, self.bias, sections={"gate_up_proj": (self.width, self.width)}),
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
