"""Attention over paged keys and values."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fastlook._models.layers.cache_specs import CacheSpec, paged_kv
from fastlook._models.layers.loader import Loader, Projection
from fastlook._models.layers.rotary import RotaryConfig
from fastlook._ops.reference import Ops
from fastlook._ops.types import Attention, Batch, Linear, LinearSpec, Norm, Rotation


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rotary: RotaryConfig
    window: int | None = None
    scale: float | None = None  # of the scores, if it is not 1 / sqrt(head_dim)
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # q_proj then has a gate after each query

    sharded: ClassVar = {"heads": "{} heads", "kv_heads": "{} key-value heads"}

    @property
    def cache(self) -> CacheSpec:
        return paged_kv(self.kv_heads, self.head_dim, self.window)

    def projections(self, hidden: int) -> tuple[Projection, ...]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return (
            Projection(
                {"q_proj": queries * (1 + self.output_gate), "k_proj": keys, "v_proj": keys},
                hidden,
                self.qkv_bias,
            ),
            Projection({"o_proj": hidden}, queries, self.output_bias, all_reduced=True),
        )

    def load(self, block: Loader, hidden: int, eps: float, group: int) -> "SelfAttention":
        loader = block.under("self_attn")
        qkv, output = map(loader.linear, self.projections(hidden))
        q_norm, k_norm = (
            loader.norm(f"{x}_norm", self.head_dim, eps) if self.qk_norm else None for x in "qk"
        )
        shape = self.heads, self.kv_heads, self.head_dim, self.scale or self.head_dim**-0.5
        return SelfAttention(
            Attention(qkv, *shape, self.window, q_norm, k_norm, group), output, self.output_gate
        )


@dataclass(frozen=True, eq=False)
class SelfAttention:
    attention: Attention
    output: Linear
    gated: bool

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.attention.qkv, self.output

    def __call__(
        self, ops: Ops, hidden: Tensor, norm: Norm, table: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        """The input of `output`."""
        rotation = Rotation(self.attention, table, cache, batch.slots[self.attention.group])
        if not self.gated:
            qkv = ops.linear(hidden, self.attention.qkv, LinearSpec(norm, rotation=rotation))
            return ops.attend(qkv, self.attention, cache, batch)
        heads = ops.linear(hidden, self.attention.qkv, LinearSpec(norm)).unflatten(
            1, (-1, self.attention.head_dim)
        )
        attended = ops.attend(ops.rotate_gated(heads, *rotation), self.attention, cache, batch)
        return ops.gate_heads(attended, heads[:, 1 : 2 * self.attention.heads : 2])
