"""Weights for a preset: random, made on the device when asked for, and the same every time."""

import math
import zlib

import torch
from torch import Tensor

from fastlook._checkpoint.weights import WeightSource

# Layouts of one model differ only in these parts of a name.
_NESTING = {"model", "language_model", "text_model", "vision_model"}
_TABLES = {"embed_tokens", "lm_head", "position_embedding", "pos_embed"}
_CHUNK = 1 << 22  # values drawn at once: small, so that drawing them does not show in peak memory

# Attention scores spread by this squared. At 1, attention over thousands of keys is a plain average,
# and a wrong position or a lost key changes nothing.
_SHARPNESS = 1.4
_LOGIT_SPREAD = 2.0


class RandomSource(WeightSource):
    """Acts as a bfloat16 checkpoint that holds every tensor. Values depend on the name and kind of device."""

    def has(self, name: str) -> bool:
        return True

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        result = torch.empty(shape, device=device, dtype=dtype)
        if result.is_meta:
            return result
        path = [part for part in name.split(".") if part not in _NESTING]
        generator = torch.Generator(result.device).manual_seed(zlib.crc32(".".join(path).encode()))
        mean, spread = _distribution(path, shape)
        for chunk in result.view(-1).split(_CHUNK):
            drawn = torch.empty_like(chunk, dtype=torch.float32).normal_(mean, spread, generator=generator)
            chunk.copy_(drawn.bfloat16())
        return result


def _distribution(path: list[str], shape: tuple[int, ...]) -> tuple[float, float]:
    """The mean and spread that keep activations near 1, and so far inside float16's range."""
    module = path[-2] if len(path) > 1 else ""
    if path[-1] == "bias":
        return 0.0, 0.05
    if path[-1] != "weight" or module in _TABLES:
        return 0.0, 1.0
    if path == ["norm", "weight"]:  # mixed signs, or a tied head would only repeat its input
        return 0.0, _LOGIT_SPREAD / math.sqrt(shape[0])
    gain = _SHARPNESS if module in ("q_proj", "k_proj", "q_norm", "k_norm") else 1.0
    if len(shape) == 1:
        return gain, 0.1
    return 0.0, gain / math.sqrt(math.prod(shape[1:]))
