"""Attention over paged keys and values."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastlook._errors import LoadError
from fastlook._models.layers.cache_specs import CacheSpec, paged_kv
from fastlook._models.layers.loader import Loader, Projection
from fastlook._models.layers.rotary import RotaryConfig
from fastlook._ops.reference import Ops
from fastlook._ops.types import Attention, Batch, Layout, Linear, LinearSpec, Norm, Rotation, TwoWay

_LARGEST_FP8_KEY_BIAS = 16  # from here on, fp8's steps are 2 or more


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rotary: RotaryConfig
    window: int | None = None
    scale: float | None = None  # of the scores, if it is not 1 / sqrt(head_dim)
    qk_norm: bool = False
    v_norm: bool = False  # which has no weights
    qkv_bias: bool = False
    output_bias: bool = False
    layout: Layout = "qkv"
    two_way: TwoWay = None
    interleaved: bool = False  # whether neighbours turn together, rather than the two halves of a head
    fp8_cache: bool = False

    sharded: ClassVar = {"heads": "{} heads", "kv_heads": "{} key-value heads"}

    @property
    def cache(self) -> CacheSpec:
        return paged_kv(self.kv_heads, self.head_dim, self.window, self.fp8_cache)

    @property
    def shares_cache(self) -> bool:
        """Whether it reads that of the last layer with an equal spec, and has none of its own."""
        return self.layout == "q"

    def bytes_read(self, tokens: int, itemsize: int) -> int:
        row = self.head_dim + 4 if self.fp8_cache else self.head_dim * itemsize
        return min(self.window or tokens, tokens) * 2 * self.kv_heads * row

    def projections(self, hidden: int, inputs: int | None = None) -> tuple[Projection, ...]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts = {"q_proj": queries * (1 + ("g" in self.layout))}
        parts |= {f"{name}_proj": keys for name in "kv" if name in self.layout}
        return (
            Projection(parts, inputs or hidden, self.qkv_bias, orders=self._orders(parts)),
            Projection({"o_proj": hidden}, queries, self.output_bias, all_reduced=True),
        )

    def _orders(self, parts: dict[str, int]) -> dict[str, Tensor]:
        """Scores stay the same when queries and keys are reordered alike, so kernels know only halves."""
        return {
            name: torch.arange(parts[name]).view(-1, self.head_dim // 2, 2).transpose(1, 2).flatten()
            for name in (("q_proj", "k_proj") if self.interleaved else ())
        }

    def load(
        self, block: Loader, hidden: int, eps: float, group: int, inputs: int | None = None
    ) -> "SelfAttention":
        loader, width = block.under("self_attn"), self.head_dim
        qkv, output = map(loader.linear, self.projections(hidden, inputs))
        if self.fp8_cache and qkv.bias is not None and "k" in self.layout and not self.qk_norm:
            self._check_key_bias(qkv.bias)
        q_norm, k_norm = (
            loader.norm(f"{x}_norm", width, eps) if self.qk_norm and x in self.layout else None for x in "qk"
        )
        v_norm = Norm(torch.ones_like(k_norm.weight), eps) if self.v_norm and k_norm else None
        shape = self.heads, self.kv_heads, width, self.scale or width**-0.5, self.window
        return SelfAttention(
            Attention(qkv, *shape, q_norm, k_norm, group, v_norm, self.layout, self.two_way), output
        )

    def _check_key_bias(self, bias: Tensor) -> None:
        keys = bias.view(-1, self.head_dim)[self.heads * (1 + ("g" in self.layout)) :][: self.kv_heads]
        if (size := float(keys.abs().max())) > _LARGEST_FP8_KEY_BIAS:
            raise LoadError(
                f"This model's keys have biases as large as {size:.0f}, beside which fp8 would round away "
                "what tells them apart. Leave kv_dtype out."
            )


@dataclass(frozen=True, eq=False)
class SelfAttention:
    attention: Attention
    output: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.attention.qkv, self.output

    def __call__(
        self, ops: Ops, hidden: Tensor, norm: Norm | None, table: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        """The input of `output`."""
        attention = self.attention
        rotation = Rotation(attention, table, cache, batch.slots[attention.group])
        if attention.layout != "qgkv":
            qkv = ops.linear(hidden, attention.qkv, LinearSpec(norm, rotation=rotation))
            return ops.attend(qkv, attention, cache, batch)
        heads = ops.linear(hidden, attention.qkv, LinearSpec(norm)).unflatten(1, (-1, attention.head_dim))
        attended = ops.attend(ops.rotate_and_cache(heads, *rotation), attention, cache, batch)
        return ops.gate_heads(attended, heads[:, 1 : 2 * attention.heads : 2])
