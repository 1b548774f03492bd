"""A speech preset's job through transformers, eager and compiled."""

import time
from statistics import median
from typing import Any

import numpy as np
import torch
import torch._inductor.config
import transformers
from transformers.initialization import no_init_weights

from fastlook._bench.random_weights import RandomSource
from fastlook._errors import GenerationError


def random_speech_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """With the very weights that fastlook draws on that device."""
    with device, no_init_weights():
        model = transformers.HiggsAudioV2ForConditionalGeneration._from_config(config, dtype=dtype)
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.copy_(RandomSource().tensor(name, tuple(parameter.shape), device, dtype))
    return model.eval()


class SpeechPeer:
    def __init__(self, config: Any, prompt: np.ndarray, device: torch.device, dtype: torch.dtype) -> None:
        self._model = random_speech_model(config, device, dtype)
        self._model.generation_config.eos_token_id = None  # random weights end a stream at random
        self._prompt = torch.from_numpy(prompt).long()[None]

    def eager(self, frames: int, runs: int) -> dict[str, float]:
        return self._measure(frames, runs, warm_up_frames=min(frames, 8))

    def compiled(self, frames: int, runs: int) -> dict[str, float]:
        """A static cache makes `generate` compile its decoding step. The warm-up sizes that cache."""
        config = transformers.CompileConfig()
        config._compile_all_devices = True  # or a CPU would run eagerly under this name
        with torch._inductor.config.patch(coordinate_descent_tuning=True):
            return self._measure(frames, runs, frames, cache_implementation="static", compile_config=config)

    def _measure(self, frames: int, runs: int, warm_up_frames: int, **settings: Any) -> dict[str, float]:
        first_call = self._seconds(warm_up_frames, settings)
        whole = median(self._seconds(frames, settings) for _ in range(runs))
        first = median(self._seconds(1, settings) for _ in range(max(runs, 3)))
        return {
            "ttft_ms": 1e3 * first,
            "decode_tok_s": (frames - 1) / (whole - first),
            "first_call_s": first_call,
        }

    def _seconds(self, frames: int, settings: dict[str, Any]) -> float:
        """`frames` follow the fixed frame that opens a stream."""
        start = time.perf_counter()
        ids = self._prompt.to(self._model.device)
        codes = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=frames + 1,
            **settings,
        ).cpu()
        if codes.shape[1] != frames + 1:
            raise GenerationError(f"transformers wrote {codes.shape[1] - 1} of {frames} frames.")
        return time.perf_counter() - start
