"""Finds the vision tower and the projector of a LLaVA that is not in one piece."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastlook._checkpoint import metadata
from fastlook._checkpoint.files import Files, Location, locate
from fastlook._checkpoint.shards import FileSource
from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Routes = dict[str, tuple[WeightSource, str]]

TRAINABLES_FILE = "non_lora_trainables.bin"  # what the original code trains beside an adapter
_TOWERS = ("clip", "clip_vision_model", "siglip", "siglip_vision_model")
_TUNED_TOWER = "model.vision_tower.vision_tower."
_PATCHES = "embeddings.patch_embedding.weight"
_FIRST_LAYER = re.compile(r"((?:.*projector\.)?)(0|linear_1)\.weight")


@dataclass(frozen=True)
class Tower:
    config: "PreTrainedConfig"
    image_config: dict[str, Any]
    routes: Routes


@dataclass(frozen=True)
class Projector:
    settings: dict[str, Any]  # the flat config that was saved with it
    routes: Routes


def open_tower(given: Location | None, settings: Mapping[str, Any], llm: WeightSource, home: Path) -> Tower:
    """A tower that was trained with the language model is stored with it, and only needs its configs."""
    tuned = _tower_prefix(llm, _TUNED_TOWER)
    files = _locate_tower(given, settings, home, needs_weights=tuned is None)
    raw = metadata.read_config(files)
    if raw.get("model_type") not in _TOWERS:
        raise LoadError(
            f"The vision tower {files.name} has model_type {raw.get('model_type')!r}, "
            "which is not supported. Pass a CLIP or SigLIP model."
        )
    config = metadata.parse_config(raw, files.name)
    own = FileSource(files)
    route = (llm, tuned) if tuned else (own, _tower_prefix(own, "") or "")
    image_config = metadata.read_processor(files)[0]
    return Tower(
        getattr(config, "vision_config", config), image_config, {"vision_tower.vision_model.": route}
    )


def _locate_tower(
    given: Location | None, settings: Mapping[str, Any], home: Path, needs_weights: bool
) -> Files:
    if given is not None:
        return locate(given, needs_tokenizer=False, needs_weights=needs_weights)
    named = settings.get("mm_vision_tower")
    if not isinstance(named, str):
        raise LoadError("A projector needs a vision tower. Pass a CLIP or SigLIP model as `vision_tower`.")
    try:
        place = home / named if os.path.isdir(home / named) else named  # noqa: PTH112 (never raises)
        return locate(place, needs_tokenizer=False, needs_weights=needs_weights)
    except LoadError as error:
        raise LoadError(
            f"The vision tower named in mm_vision_tower was not found; pass it as `vision_tower`. {error}"
        ) from error


def _tower_prefix(source: WeightSource, under: str) -> str | None:
    return next((p for p in (f"{under}vision_model.", under) if source.has(p + _PATCHES)), None)


def stored_projector(llm: WeightSource, name: str) -> Projector:
    if not llm.has("model.mm_projector.0.weight"):
        raise LoadError(f"{name} holds no model.mm_projector.0.weight. Pass its projector as `projector`.")
    routes: Routes = {
        "multi_modal_projector.linear_1.": (llm, "model.mm_projector.0."),
        "multi_modal_projector.linear_2.": (llm, "model.mm_projector.2."),
    }
    return Projector({}, routes)


def open_projector(given: Location) -> Projector:
    """A file, or a folder or Hub name that holds one. Its two layers may be under any prefix."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (never raises)
    if path.is_file():
        files = Files(os.fspath(given), path.absolute().parent)
        source = FileSource(files, path.name)
    else:
        files = locate(given, needs_tokenizer=False)
        source = FileSource(files, next(filter(files.has, ("mm_projector.bin", TRAINABLES_FILE)), None))
    names = source.names()
    first = next(filter(None, map(_FIRST_LAYER.fullmatch, names)), None)
    second = first and f"{first[1]}{'2' if first[2] == '0' else 'linear_2'}."
    if not first or f"{second}weight" not in names or f"{first[1]}4.weight" in names:
        raise LoadError(
            f"{files.name} is not a two-layer projector. "
            "Expected tensors such as model.mm_projector.0.weight and model.mm_projector.2.weight."
        )
    routes: Routes = {
        "multi_modal_projector.linear_1.": (source, f"{first[1]}{first[2]}."),
        "multi_modal_projector.linear_2.": (source, str(second)),
    }
    if newline := next((name for name in names if name.endswith("image_newline")), None):
        routes["image_newline"] = source, newline
    settings = files.json("config.json")
    return Projector(settings if "mm_vision_tower" in settings else {}, routes)
