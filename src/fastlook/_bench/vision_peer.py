"""The reference job through transformers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from fastlook._bench.peer import Peer
from fastlook._bench.reference import model_inputs, random_model
from fastlook._bench.stopwatch import Stopwatch
from fastlook._bench.workload import QUESTION


def load_peer(
    model: str | Path,
    device: torch.device,
    dtype: torch.dtype,
    is_preset: bool,
    weights_time: Stopwatch | None = None,
) -> tuple[Any, Any]:
    """The processor and the model. A preset's folder gets its random weights, and any other its own."""
    processor = transformers.AutoProcessor.from_pretrained(model, trust_remote_code=False)
    # The model's code is imported, and CUDA started, before the weights' time begins.
    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    loader = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    torch.zeros(1, device=device)
    with (weights_time or Stopwatch()).running():
        if is_preset:
            return processor, random_model(Path(model), device, dtype)
        return processor, loader.from_pretrained(model, dtype=dtype).to(device)


class VisionPeer(Peer):
    def __init__(
        self,
        model: str | Path,
        photos: Iterator[bytes],
        device: torch.device,
        dtype: torch.dtype,
        *,
        is_preset: bool,
        weights_time: Stopwatch | None = None,
    ) -> None:
        super().__init__(device)
        self._photos, self._dtype = photos, dtype
        self._processor, self._model = load_peer(model, device, dtype, is_preset, weights_time)

    def _next_input(self) -> bytes:
        return next(self._photos)

    def _generate(self, given: bytes, tokens: int, settings: dict[str, Any]) -> None:
        output = self._model.generate(
            **model_inputs(self._processor, QUESTION, given, self._device, self._dtype),
            do_sample=False,
            repetition_penalty=1.0,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            pad_token_id=self._processor.tokenizer.pad_token_id,
            **settings,
        )
        self._processor.tokenizer.decode(output[0, -tokens:].tolist())
