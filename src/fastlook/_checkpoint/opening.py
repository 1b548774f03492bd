"""From a name or folder to a `Checkpoint`."""

from collections.abc import Collection
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch

from fastlook._checkpoint import generation, metadata
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.files import Files, locate
from fastlook._checkpoint.shards import FileSource
from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError

if TYPE_CHECKING:
    from fastlook._quant.scheme import Scheme

Location = str | PathLike[str]


def open_checkpoint(
    model: Location,
    *,
    adapter: Location | None = None,
    vision_tower: Location | None = None,
    projector: Location | None = None,
    model_types: Collection[str] | None = None,
) -> Checkpoint:
    """Reads a model's small files. Its weights are downloaded and opened when they are first asked for.

    A model that is none of `model_types` is refused before its tokenizer or quantization can be.
    """
    files = locate(model)
    raw = metadata.read_config(files)
    if model_types is not None and str(raw.get("model_type")) not in model_types:
        raise LoadError(
            f"{files.name} has model_type {raw.get('model_type')!r}, which is not supported. "
            f"These are: {', '.join(sorted(model_types))}."
        )
    return _open_whole(files, raw)


def _open_whole(files: Files, raw: dict[str, Any]) -> Checkpoint:
    config = metadata.parse_config(raw, files.name)
    tokenizer = metadata.read_tokenizer(files, config)
    template = metadata.read_template(files, tokenizer)
    image_config, processor_config = metadata.read_processor(files)
    # The saved ids, not the parsed ones: a config class's default end token may be any word here.
    saved_text = raw.get("text_config") or {}
    settings = files.json("generation_config.json") or {**saved_text, **raw}
    dtype = config.dtype or config.get_text_config().dtype
    weights, scheme = _open_weights(files, raw)
    return Checkpoint(
        name=files.name,
        config=config,
        image_config=image_config,
        processor_config=processor_config,
        tokenizer=tokenizer,
        chat_template=template,
        eos_token_ids=generation.end_tokens([raw, saved_text, settings], tokenizer, template),
        sampling_defaults=generation.sampling_defaults(settings),
        dtype=dtype if isinstance(dtype, torch.dtype) else None,
        scheme=scheme,
        weights=weights,
    )


def _open_weights(files: Files, raw: dict[str, Any]) -> tuple[WeightSource, "Scheme | None"]:
    if "quantization_config" not in raw:
        return FileSource(files), None
    from fastlook._checkpoint.quantized import unpack

    return unpack(FileSource(files), raw, files.folder)
