"""Reads an adapter in PEFT's format, and matches its tensors to a checkpoint's."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastlook._checkpoint import generation, metadata
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.files import VOCABULARY_FILES, Files
from fastlook._checkpoint.llava_parts import TRAINABLES_FILE
from fastlook._checkpoint.lora import MergedSource, Update
from fastlook._checkpoint.shards import FileSource
from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Variants that no sum of matrices can express.
_REFUSED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
# The others, such as PiSSA, subtract the adapter's first values from the base weights.
_KEEPS_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_FOLLOWED = ("peft_type", "init_lora_weights", "lora_alpha", "alpha_pattern", "use_rslora")
_SHOWN_BY_TENSORS = (
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save", "use_dora", "ensure_weight_tying", "fan_in_fan_out"),
)
_ABOUT_TRAINING = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "monteclora_config"),
)
_LORA = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# PEFT names modules as they were nested in memory, which varies with the version of transformers
# and differs from the files. So the nesting is dropped, and each known one is tried.
_NESTING = re.compile(r"^((base_model|model|language_model|text_model|vision_model)\.)+")
_PREFIXES = (
    *("", "model.", "language_model.", "language_model.model."),
    *("model.language_model.", "model.text_model.", "model.vision_model."),
)
_RENAMES = (
    (r"^(vision_tower\.)+(vision_model\.)?", "vision_tower."),
    (r"^mm_projector\.0\.", "multi_modal_projector.linear_1."),
    (r"^mm_projector\.2\.", "multi_modal_projector.linear_2."),
    (r"\.(base_layer|modules_to_save)\.", "."),
)
_HEAD, _EMBEDDINGS = "lm_head.weight", "embed_tokens.weight"


def read_settings(files: Files) -> dict[str, Any]:
    """adapter_config.json, if it describes an adapter that can be merged."""
    if not files.has("adapter_config.json"):
        raise LoadError(f"{files.name} has no adapter_config.json. An adapter is a folder saved by PEFT.")
    settings = files.json("adapter_config.json")
    if settings.get("peft_type", "LORA") != "LORA":
        raise _unmergeable(files, f"peft_type={settings['peft_type']!r}")
    for key in _REFUSED:
        if settings.get(key):
            raise _unmergeable(files, key)
    if str(settings.get("init_lora_weights")).lower() not in _KEEPS_THE_BASE:
        raise _unmergeable(files, f"init_lora_weights={settings['init_lora_weights']!r}")
    known = (*_FOLLOWED, *_SHOWN_BY_TENSORS, *_ABOUT_TRAINING)
    unknown = {key: value for key, value in settings.items() if value and key not in known}
    metadata.warn_of_ignored(f"adapter_config.json of {files.name}", unknown, "PEFT's")
    return settings


def apply_adapter(base: Checkpoint, files: Files, settings: Mapping[str, Any]) -> Checkpoint:
    if base.scheme is not None:
        raise LoadError(
            f"An adapter cannot be merged into {base.name}, which is stored quantized. "
            "Keep it unmerged with adapters= or --lora, or load the unquantized model and pass `quantize`."
        )
    config = copy.deepcopy(base.config)
    text = config.get_text_config()
    embeddings = _find(base.weights, _EMBEDDINGS)
    stored_head = _find(base.weights, _HEAD)
    head = stored_head or _HEAD
    updates = read_updates(files, settings, base)

    aliases = {}
    is_tied = getattr(config, "tie_word_embeddings", False) or stored_head is None
    if embeddings and is_tied and updates.keys() & {head, embeddings} and not base.weights.has_own_head():
        # As in PEFT, an update to one of the two leaves the other as it was.
        aliases[head] = embeddings
        config.tie_word_embeddings = text.tie_word_embeddings = False
    if embeddings in updates and (saved := updates[embeddings].replacement) is not None:
        text.vocab_size = len(saved)  # tokens may have been added
    weights = MergedSource(base.weights, updates, aliases, f"The adapter {files.name}")
    return with_its_tokenizer(replace(base, config=config, weights=weights), files)


def with_its_tokenizer(checkpoint: Checkpoint, files: Files) -> Checkpoint:
    """A fine-tune that saved a tokenizer or template may have changed them."""
    if not any(map(files.has, VOCABULARY_FILES)):
        return checkpoint
    tokenizer = metadata.read_tokenizer(files, checkpoint.config)
    if not tokenizer.get_added_vocab().items() >= checkpoint.tokenizer.get_added_vocab().items():
        return checkpoint  # the language model's alone, which lacks the image token
    template = checkpoint.chat_template
    if not checkpoint.image_config or any(metadata.read_processor(files)):
        template = metadata.read_template(files, tokenizer) or template
    ends = checkpoint.eos_token_ids | generation.end_tokens([], tokenizer, template)
    return replace(checkpoint, tokenizer=tokenizer, chat_template=template, eos_token_ids=ends)


def read_updates(files: Files, settings: Mapping[str, Any], base: Checkpoint) -> dict[str, Update]:
    """By the name of the base's tensor."""
    head = _find(base.weights, _HEAD) or _HEAD
    updates: dict[str, Update] = defaultdict(Update)

    def update_of(name: str) -> Update:
        found = head if _plain(name) == _HEAD else _find(base.weights, name)
        if found is None:
            raise LoadError(
                f"The adapter {files.name} changes {name!r}, which {base.name} does not have. "
                "It was trained on another model, or is a kind of LoRA that cannot be merged."
            )
        return updates[found]

    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in _read_tensors(files).items():
        if match := _LORA.fullmatch(name):
            modules[match[1]][match[2]] = tensor
        elif name.endswith(".lora_B.bias"):
            raise _unmergeable(files, "lora_bias")
        else:
            update_of(name).replacement = tensor
    for module, parts in modules.items():
        update = update_of(f"{module}.weight")
        update.up, update.down = _factors(files, module, parts)
        update.scale = _scale(files, settings, module, rank=len(update.down))
        update.lengths = parts.get("magnitude_vector")
    return dict(updates)


def _read_tensors(files: Files) -> dict[str, Tensor]:
    main = next(filter(files.has, _WEIGHT_FILES), None)
    if main is None:
        raise LoadError(f"The adapter {files.name} has neither {' nor '.join(_WEIGHT_FILES)}.")
    sources = [FileSource(files, file) for file in (main, TRAINABLES_FILE) if files.has(file)]
    if not sources[0].names():
        raise LoadError(f"{main} of {files.name} holds no tensors. Save the adapter again.")
    return {name.removeprefix("base_model.model."): s.stored(name) for s in sources for name in s.names()}


def _factors(files: Files, module: str, parts: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Up and down as matrices. An embedding's are stored transposed, and a convolution's unflattened."""
    if "embedding_A" in parts and "magnitude_vector" in parts:
        raise _unmergeable(files, f"DoRA on the embedding {module}")
    pair = parts.get("B"), parts.get("A")
    if "embedding_A" in parts and "embedding_B" in parts:
        pair = parts["embedding_A"].T, parts["embedding_B"].T
    up, down = pair
    if up is None or down is None or min(up.ndim, down.ndim) < 2 or not 0 < up.shape[1] == len(down):
        raise LoadError(f"The adapter {files.name} lacks a matching lora_A and lora_B for {module!r}.")
    return up.flatten(1), down.flatten(1)


def _scale(files: Files, settings: Mapping[str, Any], module: str, rank: int) -> float:
    """`rank_pattern` is not needed: the tensors show each module's rank."""
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(matching, settings.get("lora_alpha", 8)) / (
            rank**0.5 if settings.get("use_rslora") else rank
        )
    except (re.error, TypeError, AttributeError) as error:
        raise LoadError(f"lora_alpha or alpha_pattern of {files.name} is not valid: {error}.") from error


def _plain(name: str) -> str:
    name = _NESTING.sub("", name)
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _find(weights: WeightSource, name: str) -> str | None:
    plain = _plain(name)
    spellings = (
        plain,
        plain.replace("vision_tower.", "vision_tower.vision_model."),
        re.sub(r"^projector\.", "mlp_AR.", plain),
        plain.replace("embed_vision.multimodal_embedder.", "embed_vision."),
        plain.replace("embed_vision.", "vision_embedder."),
    )
    return next(filter(weights.has, (p + spelling for p in _PREFIXES for spelling in spellings)), None)


def _unmergeable(files: Files, feature: str) -> LoadError:
    return LoadError(
        f"The adapter {files.name} uses {feature}, which fastlook cannot merge. It merges LoRA, rsLoRA and "
        "DoRA. Merge this one with PEFT's merge_and_unload, and load the saved model."
    )
