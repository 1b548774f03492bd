"""The reference job through transformers, eager and compiled."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch._inductor.config
import transformers

from fastlook._bench.job import QUESTION
from fastlook._bench.reference import model_inputs, random_model


class TransformersPeer:
    """A preset's folder gets the preset's random weights; a model's name or folder gets its own."""

    def __init__(
        self, model: str | Path, *, is_preset: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._device, self._dtype = device, dtype
        self._processor = transformers.AutoProcessor.from_pretrained(model, trust_remote_code=False)
        if is_preset:
            self._model = random_model(Path(model), device, dtype)
        else:
            loader = transformers.AutoModelForImageTextToText
            self._model = loader.from_pretrained(model, dtype=dtype, trust_remote_code=False).to(device)

    def eager(self, photos: Iterator[bytes], tokens: int, runs: int) -> dict[str, float]:
        return self._measure(photos, tokens, runs, warm_up_tokens=min(tokens, 8))

    def compiled(self, photos: Iterator[bytes], tokens: int, runs: int) -> dict[str, float]:
        """A static cache makes `generate` compile its decoding step. The warm-up sizes that cache."""
        config = transformers.CompileConfig()
        config._compile_all_devices = True  # or a CPU would run eagerly under this name
        with torch._inductor.config.patch(coordinate_descent_tuning=True):
            return self._measure(
                photos, tokens, runs, tokens, cache_implementation="static", compile_config=config
            )

    def _measure(
        self, photos: Iterator[bytes], tokens: int, runs: int, warm_up_tokens: int, **settings: Any
    ) -> dict[str, float]:
        """A streamer would slow the peer with a wait on every token, so the first is timed by itself."""
        first_call = self._seconds(next(photos), warm_up_tokens, settings)
        whole = median(self._seconds(next(photos), tokens, settings) for _ in range(runs))
        first = median(self._seconds(next(photos), 1, settings) for _ in range(max(runs, 3)))
        return {
            "ttft_ms": 1e3 * first,
            "decode_tok_s": (tokens - 1) / (whole - first),
            "first_call_s": first_call,
        }

    def _seconds(self, photo: bytes, tokens: int, settings: dict[str, Any]) -> float:
        start = time.perf_counter()
        output = self._model.generate(
            **model_inputs(self._processor, QUESTION, photo, self._device, self._dtype),
            do_sample=False,
            repetition_penalty=1.0,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            pad_token_id=self._processor.tokenizer.pad_token_id,
            **settings,
        )
        self._processor.tokenizer.decode(output[0, -tokens:].tolist())
        return time.perf_counter() - start
