"""The draws of `reference_sampling`, in NumPy: it sorts faster, and only kept tokens need their noise."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastlook._ops.reference_sampling import SETTINGS, scramble


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    by_row = np.frombuffer(settings.numpy().tobytes(), SETTINGS)
    with np.errstate(divide="ignore", over="ignore"):
        tokens = [_draw(row, chosen) for row, chosen in zip(logits.numpy(), by_row, strict=True)]
    return torch.from_numpy(np.array(tokens, np.int32))


def _draw(logits: np.ndarray, settings: Any) -> int:
    best = int(logits.argmax())  # a NaN counts as the largest
    if not np.isfinite(logits[best]):
        return -1
    if not settings["temperature"] > 0:
        return best
    scores = (logits - logits[best]) / max(settings["temperature"], np.float32(1e-30))
    floor = max(np.log(settings["min_p"]), _floor(scores, int(settings["top_k"]), settings["top_p"]))
    kept = np.flatnonzero(scores >= floor)
    tokens: Any = kept.astype(np.uint32)
    bits: Any = scramble(scramble(tokens ^ settings["key_low"]) ^ settings["key_high"])
    tail = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return int(kept[(scores[kept] - np.log(-np.log1p(-tail))).argmax()])


def _floor(scores: np.ndarray, top_k: int, top_p: float) -> float:
    """The lowest score that top-k and then top-p keep."""
    floor = np.partition(scores, -top_k)[-top_k] if 0 < top_k < len(scores) else -np.inf
    if top_p >= 1:
        return floor
    ranked = np.sort(scores[scores >= floor])[::-1]
    mass = np.exp(ranked).cumsum(dtype=np.float64)
    return ranked[np.searchsorted(mass, top_p * mass[-1])]
