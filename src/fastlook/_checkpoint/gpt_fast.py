"""gpt-fast's model.pth under transformers' names."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor

from fastlook._checkpoint.sources import StoredSource
from fastlook._errors import LoadError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_OUTER = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attention.wqkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.wo": ("self_attn.o_proj",),
    "feed_forward.w1": ("mlp.gate_proj",),
    "feed_forward.w3": ("mlp.up_proj",),
    "feed_forward.w2": ("mlp.down_proj",),
    "attention_norm": ("input_layernorm",),
    "ffn_norm": ("post_attention_layernorm",),
}


class GptFastSource(StoredSource):
    def __init__(self, source: StoredSource, config: "PreTrainedConfig") -> None:
        super().__init__(source.label)
        self._source = source
        self._heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        self._head_dim = getattr(config, "head_dim", None) or config.hidden_size // self._heads[0]

    def names(self) -> Collection[str]:
        return self._origins.keys()

    @cached_property
    def _origins(self) -> dict[str, tuple[str, int]]:
        """For each name, the stored tensor and the part of it that is meant."""
        origins: dict[str, tuple[str, int]] = {}
        for stored in self._source.names():
            module, _, kind = stored.rpartition(".")
            layer = re.fullmatch(r"(layers\.\d+)\.(.+)", module)
            if layer and layer[2] in _INNER:
                modules = [f"model.{layer[1]}.{inner}" for inner in _INNER[layer[2]]]
            else:
                modules = [_OUTER.get(module, module)]
            origins |= {f"{name}.{kind}": (stored, part) for part, name in enumerate(modules)}
        return origins

    def _view(self, name: str) -> Tensor:
        stored, part = self._origins[name]
        tensor = self._source.stored(stored)
        if ".wqkv." not in stored:
            return tensor
        rows = [heads * self._head_dim for heads in self._heads]
        if len(tensor) != sum(rows):
            raise LoadError(
                f"Tensor {stored!r} of {self.label} has {len(tensor)} rows, but the config asks for "
                f"{sum(rows)}. Check the numbers of heads in config.json."
            )
        tensor = tensor.split(rows)[part]
        if "v_proj" in name:
            return tensor
        # gpt-fast rotates neighbouring pairs of a head, and transformers its two halves.
        return tensor.unflatten(0, (-1, self._head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
