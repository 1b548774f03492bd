"""From a name to a Model."""

from os import PathLike
from typing import Any, cast

import torch

from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.devices import starting_meanwhile
from fastlook._engine.loading import load_checkpoint
from fastlook._engine.model import Model
from fastlook._engine.options import DEFAULT_MODEL
from fastlook._engine.settings import whole_number
from fastlook._errors import InputError
from fastlook._limits import Limits
from fastlook._models.registry import FAMILIES, SPEECH_MODEL


def load(
    model: str | PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    context: int | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    max_memory: int | str | None = None,
    adapter: str | PathLike[str] | None = None,
    vision_tower: str | PathLike[str] | None = None,
    projector: str | PathLike[str] | None = None,
    limits: Limits | None = None,
    draft: str | PathLike[str] | None = None,
    speculate: int | None = None,
    tensor_parallel: int = 1,
    compile: bool = False,
) -> Model:
    """Loads a Hugging Face checkpoint by hub name or folder. docs/api.md describes each option."""
    ranks = whole_number("tensor_parallel", tensor_parallel, 1)
    if not isinstance(compile, bool):
        raise InputError(f"compile must be True or False, not {compile!r}.", "compile")
    if speculate is not None and draft is None:
        raise InputError('speculate needs a draft=, such as "ngram".', "speculate")
    asked = {"draft": draft is not None, "tensor_parallel": ranks > 1, "compile": compile}
    modes = [name for name, is_asked in asked.items() if is_asked]
    if len(modes) > 1:
        raise InputError(f"{' and '.join(modes)} do not work together. Keep one of them.", modes[-1])
    places: dict[str, Any] = {
        "model": model,
        "adapter": adapter,
        "vision_tower": vision_tower,
        "projector": projector,
    }
    options: dict[str, Any] = {
        "dtype": dtype,
        "context": context,
        "quantize": quantize,
        "group_size": group_size,
        "max_memory": max_memory,
    }
    if ranks > 1:
        from fastlook._parallel.loading import load_parallel

        return load_parallel(ranks, places, options, device, limits)
    with starting_meanwhile(device):
        checkpoint = open_checkpoint(**places, model_types=(*FAMILIES, SPEECH_MODEL))
    if checkpoint.config.model_type == SPEECH_MODEL:
        if modes:
            raise InputError(f"{modes[0]} does not apply to a speech model. Leave it out.", modes[0])
        from fastlook._speech.loading import load_speech

        # It stands in for a Model, whose ways of writing text it refuses.
        return cast(Model, load_speech(checkpoint, device=device, limits=limits, **options))
    if draft is not None:
        from fastlook._speculation.loading import load_with_draft

        return load_with_draft(checkpoint, draft, speculate, device=device, limits=limits, **options)
    if compile:
        from fastlook._compiled.ops import CompiledOps
        from fastlook._compiled.runner import CompiledRunner

        options |= {"ops": CompiledOps, "runner_type": CompiledRunner}
    return load_checkpoint(checkpoint, device=device, limits=limits, **options)
