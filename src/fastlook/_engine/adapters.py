"""Opens the adapters that stay unmerged, and says what memory they take."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.unmerged import Adapter, SavedAdapter
from fastlook._checkpoint.weights import Weights
from fastlook._errors import InputError
from fastlook._models.decoder import DecoderConfig
from fastlook._models.family import Family
from fastlook._models.layers.loader import padded_rank


def check_names(adapters: object) -> None:
    if not isinstance(adapters, Mapping) or not all(isinstance(name, str) and name for name in adapters):
        raise InputError(
            f'adapters must map names to hub names or folders, as in {{"legal": "./lora"}}, '
            f"not {adapters!r}.",
            "adapters",
        )


def open_adapters(places: Mapping[str, Any], checkpoint: Checkpoint, family: Family) -> list[Adapter]:
    config, names = family.decoder, {"k_proj", "v_proj"}  # a layer that shares keys may store them unused
    names.update(name for part in config.parts for each in part.projections(1) for name in each.parts)
    body = family.body(Weights(checkpoint.weights, torch.device("cpu"), torch.float32)).prefix
    in_block = rf"layers\.\d+\.(\w+\.|mlp\.shared_expert\.)?({'|'.join(names)})"
    allowed = re.compile(rf"{re.escape(body)}({in_block}|per_layer_model_projection)\.weight")
    return [
        place
        if isinstance(place, Adapter)
        else SavedAdapter(place, checkpoint, lambda name: bool(allowed.fullmatch(name)))
        for place in places.values()
    ]


def adapter_bytes(adapters: Sequence[Adapter], config: DecoderConfig, itemsize: int) -> int:
    """At most: as if each changed every projection, at the largest rank of any."""
    projections = (each for part in config.parts for each in part.projections(config.hidden_size))
    width = sum(each.shape[0] + len(each.parts) * each.columns for each in projections)
    return len(adapters) * padded_rank(max((each.rank for each in adapters), default=0)) * width * itemsize


def adapter_number(name: object, loaded: Sequence[str]) -> int:
    """As a `Batch` counts them."""
    if name is None:
        return 0
    if not isinstance(name, str) or name not in loaded:
        known = f"These are loaded: {', '.join(loaded)}." if loaded else "Load it with adapters= or --lora."
        raise InputError(f"There is no adapter {name!r:.80}. {known}", "adapter")
    return loaded.index(name) + 1
