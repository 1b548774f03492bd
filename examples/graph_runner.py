"""Decodes with an unmodified transformers model, without and with CUDA graphs, and compares the two."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import fastlook

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=16)
parser.add_argument("--width", type=int, default=2048)
parser.add_argument("--tokens", type=int, default=128)
size = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.LlamaConfig(  # random weights; the default size is Llama 3.2 1B's layers
    num_hidden_layers=size.layers,
    hidden_size=size.width,
    intermediate_size=4 * size.width,
    num_key_value_heads=8,
)
with torch.device(device):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
cache = transformers.StaticCache(config=config, max_cache_len=256 + size.tokens)
tokens = torch.randint(0, config.vocab_size, (1, 256 + size.tokens), device=device)


@torch.no_grad()
def decode(step: Callable[..., Any]) -> tuple[torch.Tensor, float]:
    """The last token's logits, and tokens a second."""
    cache.reset()
    model(tokens[:, :256], past_key_values=cache).logits.cpu()
    start = time.perf_counter()
    for token in tokens[:, 256:].split(1, dim=1):
        logits = step(token, past_key_values=cache).logits
    return logits.float().cpu(), size.tokens / (time.perf_counter() - start)


graphed = fastlook.GraphRunner(model, static=["past_key_values"])
decode(graphed)  # the first call captures
(expected, eager_rate), (actual, graphed_rate) = decode(model), decode(graphed)
print(f"eager: {eager_rate:.0f} tok/s, GraphRunner: {graphed_rate:.0f} tok/s")
again, _ = decode(model)  # PyTorch's own kernels may round differently from one run to the next
print(f"largest difference in logits between two eager runs: {(again - expected).abs().max():.3f}")
print(f"and between eager and GraphRunner: {(actual - expected).abs().max():.3f}")
