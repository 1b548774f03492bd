"""A gated delta net: a mixer whose memory of earlier tokens has a fixed size."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from fastlook._models.layers.cache_specs import CacheSpec, recurrent_state
from fastlook._models.layers.loader import Loader, Projection
from fastlook._ops.reference import Ops
from fastlook._ops.types import PAGE_SIZE, Batch, GatedDelta, Linear, LinearSpec, Norm


@dataclass(frozen=True)
class GatedDeltaConfig:
    key_heads: int
    heads: int
    head_dim: int

    rotary: ClassVar = None
    shares_cache: ClassVar = False
    sharded: ClassVar = {"key_heads": "{} linear key heads", "heads": "{} linear value heads"}

    @property
    def cache(self) -> CacheSpec:
        state, record = GatedDelta.layout(self.key_heads, self.heads, self.head_dim)
        return recurrent_state(state + PAGE_SIZE * sum(record))

    @property
    def channels(self) -> tuple[int, ...]:
        return tuple(heads * self.head_dim for heads in (self.key_heads, self.key_heads, self.heads))

    def bytes_read(self, tokens: int, itemsize: int) -> int:
        return 4 * self.heads * self.head_dim**2

    def projections(self, hidden: int) -> tuple[Projection, ...]:
        values = self.heads * self.head_dim
        return (
            Projection(
                {"in_proj_qkv": sum(self.channels), "in_proj_z": values},
                hidden,
                sections={"in_proj_qkv": self.channels},
            ),
            Projection({"in_proj_b": self.heads, "in_proj_a": self.heads}, hidden),
            Projection({"out_proj": hidden}, values, all_reduced=True),
        )

    def load(self, block: Loader, hidden: int, eps: float, group: int) -> "GatedDeltaNet":
        """The decays' errors add up over the tokens, so their small projection is never quantized."""
        loader, gates = block.under("linear_attn"), None
        inputs, small, output = self.projections(hidden)
        if loader.is_packed:
            gates = replace(loader, quantizer=None).linear(small)
        else:
            inputs = inputs._replace(parts=inputs.parts | small.parts)
        exact = replace(loader, weights=replace(loader.weights, dtype=torch.float32))
        parameters = (
            exact.own_rows("conv1d.weight", self.channels, 1, 4).flatten(),
            exact.weights.tensor("norm.weight", self.head_dim),
            -exact.own_rows("A_log", (self.heads,)).exp(),
            exact.own_rows("dt_bias", (self.heads,)),
        )
        delta = GatedDelta(
            self.key_heads, self.heads, self.head_dim, torch.cat(parameters), float(eps), group
        )
        return GatedDeltaNet(delta, loader.linear(inputs), gates, loader.linear(output))


@dataclass(frozen=True, eq=False)
class GatedDeltaNet:
    delta: GatedDelta
    inputs: Linear
    gates: Linear | None  # unless they end `inputs`
    output: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(filter(None, (self.inputs, self.gates, self.output)))

    def __call__(
        self, ops: Ops, hidden: Tensor, norm: Norm | None, table: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        """The input of `output`."""
        x = ops.linear(hidden, self.inputs, LinearSpec(norm))
        gates = (
            ops.linear(hidden, self.gates, LinearSpec(norm)) if self.gates else x[:, -2 * self.delta.heads :]
        )
        return ops.gated_delta(x, gates, self.delta, cache, batch)
