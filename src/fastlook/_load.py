"""From a name to a Model."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, cast

import torch

from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.config import EngineConfig
from fastlook._engine.devices import starting_meanwhile
from fastlook._engine.model import Model, checked_limits
from fastlook._engine.options import DEFAULT_MODEL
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
    kv_dtype: str | None = None,
    adapters: Mapping[str, str | PathLike[str]] | None = None,
) -> Model:
    """Loads a Hugging Face checkpoint by hub name or folder. docs/api.md describes each option."""
    limits = checked_limits(limits)
    places: dict[str, Any] = {
        "model": model,
        "adapter": adapter,
        "vision_tower": vision_tower,
        "projector": projector,
    }
    with starting_meanwhile(device if tensor_parallel == 1 else "cpu"):  # a rank does not know its device yet
        checkpoint = open_checkpoint(**places, model_types=(*FAMILIES, SPEECH_MODEL))
    options = (
        device,
        dtype,
        context,
        quantize,
        group_size,
        max_memory,
        draft,
        speculate,
        tensor_parallel,
        compile,
        kv_dtype,
    )
    config = EngineConfig(checkpoint, *options, adapters=adapters)
    if checkpoint.config.model_type == SPEECH_MODEL:
        from fastlook._speech.model import SpeechModel

        return cast(Model, SpeechModel(config, limits))  # it refuses a Model's ways of writing text
    if tensor_parallel > 1:
        from fastlook._engine.ranks import lead, start_ranks

        return lead(config, start_ranks(config, places), lambda config: Model(config, limits))
    return Model(config, limits)
