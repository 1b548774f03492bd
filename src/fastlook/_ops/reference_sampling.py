"""Sampling in plain PyTorch.

A token is the argmax of the kept logits plus Gumbel noise. The noise is a hash of the request's seed,
the place in the answer and the token, so a draw does not depend on what else is in the batch.
"""

import numpy as np
import torch
from torch import Tensor

# One row of the `settings` tensor, which travels as int32 [rows, 6]. `Settings` in sample.cu mirrors it.
SETTINGS = np.dtype(
    [
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("top_k", "i4"),
        ("key_low", "u4"),
        ("key_high", "u4"),
    ]
)
_WORD = 0xFFFFFFFF


def scramble(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def _gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    low, high = (keys.long() & _WORD)[:, :, None].unbind(1)
    bits = scramble(scramble(torch.arange(vocab_size, device=keys.device) ^ low) ^ high)
    # Counting down from 1 keeps float32's precision for the large draws, which are the ones that win.
    tail = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-tail))


def _keep_likeliest(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Applies top-k and then top-p, as transformers does. Ties with the last kept token stay."""
    ranked = scores.sort(descending=True).values
    last = torch.where(top_k > 0, top_k, scores.shape[1]).clamp(max=scores.shape[1]).long() - 1
    mass = ranked.masked_fill(ranked < ranked.gather(1, last), -torch.inf).softmax(-1)
    within = ((mass.cumsum(-1) - mass < top_p) | (top_p >= 1)).sum(-1, keepdim=True)
    floor = ranked.gather(1, torch.minimum(last, (within - 1).clamp(min=0)))
    return scores.masked_fill(scores < floor, -torch.inf)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    temperature, top_p, min_p = settings[:, :3, None].view(torch.float32).unbind(1)
    top_k = settings[:, 3:4]
    best, tokens = logits.max(-1)
    can_peek = logits.is_cpu  # elsewhere, looking at the settings would wait for the device
    if not can_peek or (temperature > 0).any():
        scores = (logits - best[:, None]) / temperature.clamp(min=1e-30)
        if not can_peek or ((top_k > 0) | (top_p < 1)).any():
            scores = _keep_likeliest(scores, top_k, top_p)
        scores = scores.masked_fill(scores < min_p.log(), -torch.inf)
        drawn = (scores + _gumbel_noise(settings[:, 4:], logits.shape[1])).argmax(-1)
        tokens = torch.where(temperature[:, 0] > 0, drawn, tokens)
    return torch.where(best.isfinite(), tokens, -1).int()
