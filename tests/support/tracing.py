"""The logits behind an answer, through the same steps that requests take."""

import torch

from fastlook._engine.streams import Stream, final_answer
from fastlook._runtime.sequence import Trace


def start_trace(model, prompt, images, forced, **options):
    trace = Trace(list(forced))
    settings = {**options, "max_tokens": len(forced), "ignore_eos": True}
    return Stream(model._starter(prompt, images, settings, trace=trace)), trace


def trace_logits(model, prompt, images=None, *, forced, **options):
    """float32 [len(forced), vocab] on the CPU. Row i holds the logits that forced[i] is chosen from."""
    stream, trace = start_trace(model, prompt, images, forced, **options)
    final_answer(stream)
    return torch.stack(trace.logits)
