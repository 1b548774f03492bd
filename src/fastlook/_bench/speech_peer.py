"""A speech preset's job through transformers."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from fastlook._bench.peer import Peer
from fastlook._bench.random_weights import RandomSource
from fastlook._errors import GenerationError


def random_speech_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """With the very weights that fastlook draws on that device."""
    with device, no_init_weights():
        model = transformers.HiggsAudioV2ForConditionalGeneration._from_config(config, dtype=dtype)
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.copy_(RandomSource().tensor(name, tuple(parameter.shape), device, dtype))
    return model.eval()


class SpeechPeer(Peer):
    def __init__(self, config: Any, prompt: np.ndarray, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device)
        self._model = random_speech_model(config, device, dtype)
        self._model.generation_config.eos_token_id = None  # random weights end a stream at random
        self._prompt = torch.from_numpy(prompt).long()[None]

    def _next_input(self) -> Tensor:
        return self._prompt

    def _generate(self, given: Tensor, tokens: int, settings: dict[str, Any]) -> None:
        """The tokens are frames, and follow the fixed frame that opens a stream."""
        ids = given.to(self._device)
        codes = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=tokens + 1,
            **settings,
        ).cpu()
        if codes.shape[1] != tokens + 1:
            raise GenerationError(f"transformers wrote {codes.shape[1] - 1} of {tokens} frames.")
