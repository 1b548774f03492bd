"""The dimensions of a decoder, free of any checkpoint's spelling."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RotaryConfig:
    frequencies: tuple[float, ...]  # radians per position for each of head_dim / 2 pairs, scaling applied
    axes: tuple[int, ...]  # which of the three position axes turns each pair; all 0 for plain text models
    gain: float = 1.0  # multiplies cos and sin (YaRN)


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # per layer: keys that a query sees, itself included; None for all
    rotary: RotaryConfig
    norm_eps: float
    max_positions: int
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)

    def kv_bytes_per_token(self, itemsize: int) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * itemsize
