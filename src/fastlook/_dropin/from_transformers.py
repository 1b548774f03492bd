"""From a transformers model and its processor to a Model."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fastlook._checkpoint import generation
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._dropin import hqq
from fastlook._dropin.source import ModuleSource, fuse_in_place
from fastlook._engine.devices import choose_dtype
from fastlook._engine.model import Model, load_checkpoint
from fastlook._errors import InputError, LoadError
from fastlook._limits import Limits
from fastlook._models.registry import family_of
from fastlook._ops.backends import choose_ops


def from_transformers(
    model: Any,
    processor_or_tokenizer: Any,
    *,
    context: int | None = None,
    max_memory: int | str | None = None,
    limits: Limits | None = None,
) -> Model:
    """Runs a model that is in memory on the weights that it holds. See docs/migrating.md."""
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    checkpoint = describe(model, processor_or_tokenizer)
    family = family_of(checkpoint)
    device, dtype = _device_of(model), choose_dtype(checkpoint.dtype, torch.device("cpu"))
    prefix = family.body(Weights(checkpoint.weights, device, dtype)).prefix
    layers = len(family.decoder.blocks)
    try:
        scheme = hqq.quantization_of(model, prefix, layers)
    except AttributeError as error:
        raise LoadError(f"This model's layers are not the ones that transformers builds: {error}.") from None
    if scheme and getattr(family.decoder.blocks[0].mixer, "interleaved", False):
        raise LoadError(
            f"HQQ layers cannot be taken from {checkpoint.name}. Use fastlook.load with quantize=."
        )
    # With operations of their own, since the engine's belong to its thread.
    prepared = hqq.replace_in_place(
        model, prefix, layers, lambda: choose_ops(device, dtype, family.decoder.widths, True)
    )
    fuse_in_place(model)
    return load_checkpoint(
        replace(checkpoint, scheme=scheme),
        device=device,
        dtype=dtype,
        context=context,
        max_memory=max_memory,
        limits=limits,
        in_place=True,
        prepared=prepared,
    )


def describe(model: Any, processor: Any) -> Checkpoint:
    """What `open_checkpoint` would find if the two were saved. It changes neither."""
    _check_model(model)
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"Pass the model's processor or fast tokenizer, not a {type(processor).__name__}.",
            "processor_or_tokenizer",
        )
    config, embedding = copy.deepcopy(model.config), model.get_input_embeddings().weight
    sees = getattr(config, "vision_config", None) is not None
    if sees and not hasattr(processor, "image_processor"):
        raise InputError(
            "This model reads images, so pass its processor (AutoProcessor), not only its tokenizer.",
            "processor_or_tokenizer",
        )
    config.tie_word_embeddings = getattr(model.get_output_embeddings(), "weight", None) is embedding
    template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    settings = model.generation_config.to_dict()
    return Checkpoint(
        name=model.name_or_path or type(model).__name__,
        config=config,
        image_config=processor.image_processor.to_dict() if sees else {},
        processor_config=processor.to_dict() if sees else {},
        tokenizer=tokenizer,
        chat_template=template,
        eos_token_ids=generation.end_tokens([settings], tokenizer, template),
        sampling_defaults=generation.sampling_defaults(settings),
        dtype=embedding.dtype,
        scheme=None,
        weights=ModuleSource(model),
    )


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "generation_config"):
        raise InputError(
            f"model must be a transformers model that can generate, not a {type(model).__name__}. "
            "For a name or a folder, use fastlook.load.",
            "model",
        )
    for name, module in model.named_modules():
        if hasattr(module, "base_layer") or hasattr(module, "modules_to_save"):
            raise LoadError(
                f"{name} has an adapter. Call merge_and_unload() first, or fastlook.load(adapter=)."
            )
        weight = module._parameters.get("weight")
        is_plain = weight is None or (type(weight.data) is torch.Tensor and weight.dtype.itemsize > 1)
        if not hqq.is_hqq(module) and (not is_plain or hasattr(module, "qweight")):
            raise LoadError(
                f"{name} is a quantized {type(module).__name__}, and only HQQLinear can be used in memory. "
                "Use fastlook.load, which reads AWQ, GPTQ and compressed-tensors, and takes quantize=."
            )


def _device_of(model: nn.Module) -> torch.device:
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise LoadError(
            f"This model's weights are on {', '.join(sorted(map(str, devices)))}. Put all of them on one "
            "device, or use fastlook.load with quantize= or tensor_parallel=."
        )
    return devices.pop()
