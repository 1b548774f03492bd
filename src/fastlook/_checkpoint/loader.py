"""From a name or folder to a `Checkpoint`."""

from collections.abc import Collection
from typing import Any

import torch

from fastlook._checkpoint import adapters, generation, metadata, original_higgs, original_llava
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.files import Files, Location, locate
from fastlook._checkpoint.gpt_fast import GptFastSource
from fastlook._checkpoint.llava_parts import TRAINABLES_FILE
from fastlook._checkpoint.pooling import POOLING_FILES
from fastlook._checkpoint.quantized import unpack
from fastlook._checkpoint.shards import FileSource
from fastlook._errors import LoadError


def open_checkpoint(
    model: Location,
    *,
    adapter: Location | None = None,
    vision_tower: Location | None = None,
    projector: Location | None = None,
    model_types: Collection[str] | None = None,
) -> Checkpoint:
    """Reads a model's small files. Its weights are downloaded and opened when they are first asked for.

    A model that is none of `model_types` is refused before its tokenizer, quantization or parts can be.
    """
    files = locate(model)
    raw = original_higgs.converted_config(metadata.read_config(files), files.name)
    is_original = original_llava.is_original(raw)
    own = original_llava.language_model_config(raw) if is_original else raw
    if model_types is not None and str(own.get("model_type")) not in model_types:
        raise LoadError(
            f"{files.name} has model_type {own.get('model_type')!r}, which is not supported. "
            f"fastlook runs: {', '.join(model_types)}."
        )
    checkpoint = _open_whole(files, own)

    tuning = None if adapter is None else locate(adapter, needs_tokenizer=False)
    lora_settings = {} if tuning is None else adapters.read_settings(tuning)
    sees = getattr(checkpoint.config, "vision_config", None) is not None
    if not sees and projector is None and tuning is not None and tuning.has(TRAINABLES_FILE):
        projector = tuning.folder / TRAINABLES_FILE
    if is_original or vision_tower is not None or projector is not None:
        if sees:
            raise LoadError(
                f"{files.name} has its own vision tower. `vision_tower` and `projector` go with a "
                "language model, or with a LLaVA in the original layout."
            )
        checkpoint = original_llava.assemble(checkpoint, raw, files, vision_tower, projector)
    return checkpoint if tuning is None else adapters.apply_adapter(checkpoint, tuning, lora_settings)


def _open_whole(files: Files, raw: dict[str, Any]) -> Checkpoint:
    config = metadata.parse_config(raw, files.name)
    tokenizer = metadata.read_tokenizer(files, config)
    template = metadata.read_template(files, tokenizer)
    image_config, processor_config = metadata.read_processor(files)
    if getattr(config, "vision_config", None) is not None and not files.has_image_settings():
        raise LoadError(f"{files.name} has no preprocessor_config.json. Copy its base model's there.")
    # The saved ids, not the parsed ones: a config class's default end token may be any word here.
    saved_text = raw.get("text_config") or {}
    settings = files.json("generation_config.json") or {**saved_text, **raw}
    dtype = config.dtype or config.get_text_config().dtype
    stored = FileSource(files)
    weights, scheme = unpack(
        GptFastSource(stored, config) if stored.is_gpt_fast() else stored, raw, files.folder
    )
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
        pooling_files={file: files.text(file) for file in POOLING_FILES if files.has(file)},
    )
