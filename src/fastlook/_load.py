"""From a name to a Model."""

from os import PathLike

import torch

from fastlook._checkpoint.opening import open_checkpoint
from fastlook._engine.loading import load_checkpoint
from fastlook._engine.model import Model
from fastlook._engine.options import DEFAULT_MODEL
from fastlook._limits import Limits
from fastlook._models.registry import FAMILIES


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
) -> Model:
    """Loads a Hugging Face checkpoint by hub name or folder. docs/api.md describes each option."""
    return load_checkpoint(
        open_checkpoint(
            model, adapter=adapter, vision_tower=vision_tower, projector=projector, model_types=FAMILIES
        ),
        device=device,
        dtype=dtype,
        context=context,
        quantize=quantize,
        group_size=group_size,
        max_memory=max_memory,
        limits=limits,
    )
