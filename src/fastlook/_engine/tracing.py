"""The logits behind an answer, through the same steps that requests take."""

from typing import Unpack

import torch
from torch import Tensor

from fastlook._engine.model import Images, Model, PromptInput
from fastlook._engine.options import Options
from fastlook._engine.streams import Stream, final_answer
from fastlook._runtime.job import Trace


def trace_logits(
    model: Model, prompt: PromptInput, images: Images = None, *, forced: list[int], **options: Unpack[Options]
) -> Tensor:
    """float32 [len(forced), vocab] on the CPU. Row i holds the logits that forced[i] is chosen from."""
    trace = Trace(list(forced))
    settings = {**options, "max_tokens": len(forced), "ignore_eos": True}
    final_answer(Stream(model._starter(prompt, images, settings, trace=trace)))
    return torch.stack(trace.logits)
