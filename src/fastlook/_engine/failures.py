"""Turns whatever went wrong in a request into the error that its caller gets."""

import traceback

import torch

from fastlook._errors import FastlookError, GenerationError
from fastlook._runtime.memory import is_out_of_memory


def out_of_memory(device: torch.device | str) -> GenerationError:
    return GenerationError(
        f"This request ran out of memory on {device}. Free some, send less (lower "
        "max_image_tokens, or a shorter recording), or load the model with a smaller context= or quantize=."
    )


def not_finite(dtype: torch.dtype) -> GenerationError:
    overflows = dtype == torch.float16
    remedy = 'Load it with dtype="bfloat16" or "float32".' if overflows else "Its weights may be damaged."
    return GenerationError(f"The model's logits are not finite numbers. {remedy}")


def explain(error: Exception, device: torch.device | str) -> FastlookError:
    """The result holds no frame: a caller may keep it, and frames would keep tensors and images alive."""
    if isinstance(error, FastlookError):
        explained = error
    elif is_out_of_memory(error):
        explained = out_of_memory(device)
    else:
        explained = GenerationError(f"This request failed: {type(error).__name__}: {error}")
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        explained.__cause__ = error
    _drop_frames(error)
    return explained


def _drop_frames(error: BaseException | None) -> None:
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        _drop_frames(error.__cause__)
        _drop_frames(error.__context__)
