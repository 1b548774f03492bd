"""Weights for a preset: random, made on the device when asked for, and the same every time.

They are scaled so that a fault in attention shows in the logits. Plain random layers make all tokens
alike within a few layers, after which a wrong position or a lost key changes less than rounding does.
"""

import math
import zlib

import torch
from torch import Tensor

from fastlook._checkpoint.unmerged import Adapter
from fastlook._checkpoint.weights import WeightSource

# Layouts of one model differ only in these parts of a name.
_NESTING = {"model", "language_model", "text_model", "vision_model"}
_CHUNK = 1 << 22  # values drawn at once: few, so that drawing them does not show in peak memory
_LOGIT_SPREAD = 2.0

_TABLES = {"embed_tokens", "lm_head", "position_embedding", "pos_embed"}
_TABLES |= {"embed_audio_tokens", "audio_lm_head"}
# These read a GELU, whose mean would add the same vector to every token. Rows that sum to zero cancel it.
_CENTRED = {"fc2", "linear_fc2", "linear_2"}
# Sharp attention, and small steps along the residual stream. The first layer's attention is the exception:
# it alone sees tokens that no other layer has mixed, and it gets most of the say.
_SCORING = ("q_proj", "k_proj", "q_norm", "k_norm")
_DECODER_GAINS = dict.fromkeys(_SCORING, 1.3) | {"o_proj": 0.25, "out_proj": 0.25, "down_proj": 0.4}
_DECODER_GAINS |= {"post_self_attn_layernorm": 0.25, "post_mlp_layernorm": 0.4}  # GLM norms their results
_FIRST_LAYER_GAINS = _DECODER_GAINS | dict.fromkeys(_SCORING, 1.6) | {"o_proj": 5.0, "out_proj": 2.0}
_FIRST_LAYER_GAINS |= {"post_self_attn_layernorm": 1.5}
_TOWER_GAINS = {"out_proj": 0.1, "o_proj": 0.1, "proj": 0.1, "fc2": 0.2, "linear_fc2": 0.2, "down_proj": 0.2}
# Gemma norms each half's result, so there the norms take these gains.
_SANDWICH_GAINS = {"post_attention_layernorm": 0.25, "post_feedforward_layernorm": 0.4}
_SANDWICH_GAINS |= {"post_per_layer_input_norm": 0.1}
_OTHERS = {"A_log": (-3.0, 1.5), "layer_scalar": (1.0, 0.02), "per_expert_scale": (1.0, 0.1)}
_OTHERS |= {"std_scale": (1.0, 0.1), "input_min": (-4.0, 0.1), "output_min": (-4.0, 0.1)}
_OTHERS |= {"input_max": (4.0, 0.1), "output_max": (4.0, 0.1)}


class RandomSource(WeightSource):
    """Acts as a bfloat16 checkpoint that holds every tensor. Values depend on the name and kind of device."""

    def __init__(self, model_type: str = "") -> None:
        self._model_type = model_type

    def has(self, name: str) -> bool:
        return True

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        result = torch.empty(shape, device=device, dtype=dtype)
        return result if result.is_meta else self._fill(result, name, result.device)

    def pinned(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._fill(torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda"), name, device)

    def _fill(self, result: Tensor, name: str, device: torch.device) -> Tensor:
        path, shape = [part for part in name.split(".") if part not in _NESTING], tuple(result.shape)
        generator = torch.Generator(device).manual_seed(zlib.crc32(".".join(path).encode()))
        mean, spread = (_for_gemma4 if self._model_type == "gemma4" else _distribution)(path, shape)
        is_offset = (
            self._model_type.startswith("qwen3_5") and path[0] != "visual" and "linear_attn" not in path
        )
        mean -= is_offset and len(shape) == 1
        rows = result.view(shape[0] if shape else 1, -1)
        for chunk in rows.split(max(_CHUNK // rows.shape[1], 1)):
            drawn = torch.empty(chunk.shape, device=device).normal_(mean, spread, generator=generator)
            if len(shape) == 2 and path[-2] in _CENTRED:
                drawn -= drawn.mean(1, keepdim=True)
            chunk.copy_(drawn.bfloat16())
        return result


class RandomAdapter(Adapter):
    """Changes every projection of the decoder by about a tenth."""

    rank = 16

    def __init__(self, label: str, device: torch.device) -> None:
        self._label, self._device = label, device

    def factors(self, name: str, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{self._label} {name}".encode()))
        up, down = (torch.randn(n, self.rank, generator=generator, device=self._device) for n in shape)
        return up * (0.1 / math.sqrt(self.rank)), down.T / math.sqrt(shape[1])


def _for_gemma4(path: list[str], shape: tuple[int, ...]) -> tuple[float, float]:
    """It scales its embeddings up and its routers' inputs down, and does not scale its scores."""
    module, root = ["", *path][-2], math.sqrt(shape[-1]) if shape else 1
    if module.startswith("embed_tokens"):
        return 0.0, 1 / root
    if path == ["norm", "weight"]:
        return 0.0, _LOGIT_SPREAD
    if module in _SCORING and len(shape) == 1:
        mean = _gain(path) / math.sqrt(root)
    elif module in _SANDWICH_GAINS:
        mean = 1.5 if path[:3] == ["layers", "0", "post_attention_layernorm"] else _SANDWICH_GAINS[module]
    elif path[-2:] == ["router", "scale"]:
        mean = root
    else:
        return _distribution(path, shape)
    return mean, mean / 10


def _distribution(path: list[str], shape: tuple[int, ...]) -> tuple[float, float]:
    """The mean and spread that keep activations near 1, and so far inside float16's range."""
    if path[-1] == "bias":
        return 0.0, 0.02
    if path[-1] in _OTHERS:
        return _OTHERS[path[-1]]
    if path[-2:-1] == ["experts"]:
        return 0.0, _gain([*path, "weight"]) / math.sqrt(shape[-1])
    if path[-1] != "weight" or path[-2] in _TABLES:
        return 0.0, 1.0
    if path == ["norm", "weight"]:  # mixed signs, or a tied head would only repeat its input
        return 0.0, _LOGIT_SPREAD / math.sqrt(shape[0])
    if len(shape) == 1:
        return _gain(path), 0.1
    return 0.0, _gain(path) / math.sqrt(math.prod(shape[1:]))


def _gain(path: list[str]) -> float:
    module = path[-2]
    if path[0] == "layers":
        return (_FIRST_LAYER_GAINS if path[1] == "0" else _DECODER_GAINS).get(module, 1.0)
    if "layers" in path or "blocks" in path:
        return _TOWER_GAINS.get(module, 1.0)
    return 0.5 if module == "patch_embedding" else 1.0  # neighbouring patches look alike; positions do not
