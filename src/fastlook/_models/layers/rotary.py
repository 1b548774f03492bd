"""Rotary frequencies, with a checkpoint's long-context scaling applied."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastlook._errors import LoadError


@dataclass(frozen=True)
class RotaryConfig:
    frequencies: tuple[float, ...]  # radians per position for each pair that turns, scaling applied
    axes: tuple[int, ...]  # which of the three position axes turns each pair; all 0 for plain text models
    gain: float = 1.0  # multiplies cos and sin (YaRN)

    def on(self, device: torch.device) -> tuple[Tensor, Tensor, float]:
        """As `Ops.rotary_table` takes it."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=device)
        return frequencies, torch.tensor(self.axes, dtype=torch.int32, device=device), self.gain


def plain_frequencies(base: float, width: int) -> Tensor:
    """In float32 like the models' training code: far positions magnify a difference in the last bit."""
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def read_rotary(
    settings: Mapping[str, Any], head_dim: int, max_positions: int, partial: bool = False
) -> RotaryConfig:
    """`settings` is a transformers config's `rope_parameters`. Only a `partial` model reads its factor."""
    kind = settings.get("rope_type", "default")
    share = settings.get("partial_rotary_factor", 1.0)
    if partial:
        head_dim = int(head_dim * share)
    elif share != 1.0 and kind != "proportional":
        raise LoadError(
            f"This model sets partial_rotary_factor={settings['partial_rotary_factor']}. "
            "In this family, rotary positions turn the whole head."
        )
    frequencies, gain = plain_frequencies(settings["rope_theta"], head_dim), 1.0
    if kind == "linear":
        frequencies = frequencies / settings["factor"]
    elif kind == "proportional":  # its slow pairs stand still
        frequencies[int(share * head_dim // 2) :] = 0
        frequencies = frequencies / settings.get("factor", 1.0)
    elif kind == "llama3":
        frequencies = _llama3(frequencies, settings)
    elif kind == "yarn":
        frequencies, gain = _yarn(frequencies, settings, max_positions)
    elif kind != "default":
        raise LoadError(
            f"This model's rotary scaling, {kind!r}, is not supported. "
            "fastlook runs 'default', 'linear', 'proportional', 'llama3' and 'yarn'."
        )
    return RotaryConfig(tuple(frequencies.tolist()), (0,) * (head_dim // 2), gain)


def _blend(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Fast pairs (`kept` of 1 or more) stay as trained; slow ones (0 or less) are slowed by `factor`."""
    return torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1))


def _llama3(frequencies: Tensor, settings: Mapping[str, Any]) -> Tensor:
    turns = settings["original_max_position_embeddings"] * frequencies / math.tau
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    return _blend(frequencies, settings["factor"], (turns - low) / (high - low))


def _yarn(frequencies: Tensor, settings: Mapping[str, Any], max_positions: int) -> tuple[Tensor, float]:
    trained, pairs = settings["original_max_position_embeddings"], len(frequencies)
    factor = settings.get("factor") or max_positions / trained

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(trained / (turns * math.tau), settings["rope_theta"])

    def gain_at(strength: float) -> float:
        return 1.0 + 0.1 * strength * math.log(max(factor, 1.0))

    first, last = (
        pair_that_makes(settings.get("beta_fast") or 32),
        pair_that_makes(settings.get("beta_slow") or 1),
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (torch.arange(pairs) - first) / (last - first or 0.001)

    gain = settings.get("attention_factor")
    if gain is None:
        above, below = settings.get("mscale"), settings.get("mscale_all_dim")
        gain = gain_at(above) / gain_at(below) if above and below else gain_at(1.0)
    return _blend(frequencies, factor, kept), gain
