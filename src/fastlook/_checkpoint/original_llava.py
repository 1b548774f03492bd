"""The original LLaVA layout, and a LLaVA in three parts, presented in transformers' layout."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tokenizers import normalizers, pre_tokenizers

from fastlook._checkpoint import generation, llava_parts, metadata
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.files import Files, Location
from fastlook._checkpoint.sources import RoutedSource
from fastlook._errors import LoadError

_IMAGE, _START, _END = "<image>", "<im_start>", "<im_end>"
_TEXT_MODELS = {
    "llava": "llama",
    "llava_llama": "llama",
    "llava_mistral": "mistral",
    "llava_qwen": "qwen2",
    "llava_qwen2": "qwen2",
}
_ARCHITECTURES = {"LlavaMistralForCausalLM": "mistral", "LlavaQwenForCausalLM": "qwen2"}
_SUPPORTED = {
    "mm_projector_type": ("mlp2x_gelu",),
    "mm_resampler_type": (),
    "mm_vision_select_feature": ("patch", "cls_patch"),
    "image_aspect_ratio": ("square", "pad", "anyres"),
}
_GRIDS = ((1, 2), (2, 1), (2, 2), (3, 1), (1, 3))  # LLaVA-1.6's, in tiles

# Chat templates for checkpoints that saved none. They write the prompts of the `-hf` releases.
# This part sets `said` to a message's images, then its text.
_EACH_MESSAGE = (
    "{% for message in messages %}{% set said %}"
    "{% if message.content is string %}{{ message.content | replace('<image>', 'MARKER') }}{% else %}"
    "{% for part in message.content if part.type == 'image' %}{{ 'MARKER\\n' }}{% endfor %}"
    "{{ message.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join(' ') }}"
    "{% endif %}{% endset %}"
)
_VICUNA = (
    "{% if message.role != 'system' %}{{ message.role | upper }}: {% endif %}{{ said + ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_MISTRAL = (
    "{% if message.role == 'user' %}[INST] {{ said }} [/INST]"
    "{% elif message.role == 'assistant' %} {{ said + eos_token }}{% endif %}{% endfor %}"
)
_CHATML = (
    "<|im_start|>{{ message.role + '\\n' + said + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)


def is_original(raw: Mapping[str, Any]) -> bool:
    return "mm_vision_tower" in raw and "text_config" not in raw


def language_model_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A flat config is its language model's, with LLaVA's settings added and its type renamed."""
    _check_settings(raw)
    kind = _TEXT_MODELS.get(str(raw.get("model_type")), raw.get("model_type"))
    architecture = str((raw.get("architectures") or [""])[0])
    kept = {key: value for key, value in raw.items() if key not in ("architectures", "auto_map")}
    return kept | {"model_type": _ARCHITECTURES.get(architecture, kind)}


def assemble(
    llm: Checkpoint,
    raw: Mapping[str, Any],
    files: Files,
    vision_tower: Location | None,
    projector: Location | None,
) -> Checkpoint:
    """Gives a language model its sight. `raw` is its config as saved, among its `files`."""
    if projector is None:
        bridge = llava_parts.stored_projector(llm.weights, llm.name)
    else:
        bridge = llava_parts.open_projector(projector)
    settings = {**bridge.settings, **raw}
    _check_settings(settings)
    tower = llava_parts.open_tower(vision_tower, settings, llm.weights, files.folder)
    own = {"language_model.": (llm.weights, ""), "image_newline": (llm.weights, "model.image_newline")}
    weights = RoutedSource(own | tower.routes | bridge.routes)

    has_class_token = tower.config.model_type == "clip_vision_model"
    drops_it = has_class_token and settings.get("mm_vision_select_feature") != "cls_patch"
    strategy = {"vision_feature_select_strategy": "default" if drops_it else "full"}
    aspect = settings.get("image_aspect_ratio") or ("anyres" if weights.has("image_newline") else "square")
    tiled = aspect == "anyres"
    grids = {"image_grid_pinpoints": _pinpoints(settings, tower.config.image_size)} if tiled else {}
    kind = "llava_next" if tiled else "llava"
    tokenizer = _tokenizer(llm, files, kind)
    template = _template(llm, bool(settings.get("mm_use_im_start_end")))
    config = {
        "model_type": kind,
        "text_config": llm.config.to_dict(),
        "vision_config": tower.config.to_dict(),
        "image_token_index": tokenizer.convert_tokens_to_ids(_IMAGE),
        "vision_feature_layer": settings.get("mm_vision_select_layer", -2),
        "multimodal_projector_bias": weights.has("multi_modal_projector.linear_1.bias"),
        "tie_word_embeddings": llm.config.tie_word_embeddings,
        "dtype": llm.dtype,
    }
    processor = {
        "processor_class": "LlavaNextProcessor" if tiled else "LlavaProcessor",
        "patch_size": tower.config.patch_size,
        "num_additional_image_tokens": int(has_class_token),
    }
    image_config = {key: value for key, value in tower.image_config.items() if key != "processor_class"}
    if tiled:
        image_config |= {"image_processor_type": "LlavaNextImageProcessor", **grids}
    elif aspect == "pad":
        image_config |= {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    return replace(
        llm,
        config=metadata.parse_config(config | strategy | grids, llm.name),
        image_config=image_config,
        processor_config=processor | strategy,
        tokenizer=tokenizer,
        chat_template=template,
        eos_token_ids=llm.eos_token_ids | generation.end_tokens([], tokenizer, template),
        weights=weights,
    )


def _tokenizer(llm: Checkpoint, files: Files, kind: str) -> Any:
    """With the image token, whose id may lie beyond the embeddings: features always replace its rows."""
    tokenizer = llm.tokenizer
    if files.has("tokenizer.json"):
        # transformers reads the same file differently for a LLaVA than for its language model.
        tokenizer = metadata.read_tokenizer(files, metadata.parse_config({"model_type": kind}, llm.name))
    elif isinstance(tokenizer.backend_tokenizer.pre_tokenizer, pre_tokenizers.Metaspace):
        # The original code tokenizes the text after an image afresh, so it begins with a space too.
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(spaces)
        tokenizer.backend_tokenizer.pre_tokenizer = None
    tokenizer.add_tokens([_IMAGE], special_tokens=True)
    return tokenizer


def _template(llm: Checkpoint, marks_images: bool) -> str:
    added = llm.tokenizer.get_added_vocab()
    if not marks_images:
        return llm.chat_template or template_for(llm.config.model_type, added, _IMAGE)
    if _START not in added or _END not in added:
        raise LoadError(f"{llm.name} sets mm_use_im_start_end, but its tokenizer lacks {_START} and {_END}.")
    return template_for(llm.config.model_type, added, _START + _IMAGE + _END)


def template_for(text_model: str, added_tokens: Collection[str], image_marker: str) -> str:
    turns = _MISTRAL if text_model == "mistral" else _CHATML if "<|im_start|>" in added_tokens else _VICUNA
    return _EACH_MESSAGE.replace("MARKER", image_marker) + turns


def _check_settings(settings: Mapping[str, Any]) -> None:
    tiled = settings.get("image_aspect_ratio") == "anyres"
    for key, allowed in (_SUPPORTED | ({"mm_patch_merge_type": ("spatial_unpad",)} if tiled else {})).items():
        value = settings.get(key)
        if value is not None and value not in allowed:
            choices = " or ".join(map(repr, allowed)) or "none"
            raise LoadError(
                f"This LLaVA has {key}={value!r}, which is not supported. fastlook runs {choices}."
            )


def _pinpoints(settings: Mapping[str, Any], tile: int) -> list[list[int]]:
    saved = settings.get("image_grid_pinpoints") or [[across * tile, down * tile] for across, down in _GRIDS]
    try:
        sizes = [[int(a), int(b)] for a, b in (json.loads(saved) if isinstance(saved, str) else saved)]
    except (TypeError, ValueError) as error:
        raise LoadError(f"image_grid_pinpoints must be a list of [width, height], not {saved!r}.") from error
    # transformers reads them as [height, width]. A list that holds both turns of every size
    # stays as it is, so that ties fall as they do in the `-hf` releases.
    turned = [size[::-1] for size in sizes]
    return sizes if sorted(turned) == sorted(sizes) else turned
