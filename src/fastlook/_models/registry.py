"""Finds the family that runs a checkpoint."""

from collections.abc import Callable

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._errors import LoadError
from fastlook._models.families import (
    gemma3,
    gemma4,
    glm_ocr,
    llava,
    llava_next,
    llava_onevision,
    mistral3,
    paddleocr_vl,
    qwen2_5_vl,
    qwen2_vl,
    qwen3_vl,
    smolvlm,
)
from fastlook._models.family import Family
from fastlook._models.text_models import TEXT_MODELS, text_family

SPEECH_MODEL = "higgs_audio_v2"
FAMILIES: dict[str, Callable[[Checkpoint], Family]] = {
    "llava": llava.family,
    "llava_next": llava_next.family,
    "llava_onevision": llava_onevision.family,
    "qwen2_vl": qwen2_vl.family,
    "qwen2_5_vl": qwen2_5_vl.family,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), qwen3_vl.family),
    **dict.fromkeys(("gemma3", "gemma3_text"), gemma3.family),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), gemma4.family),
    "idefics3": smolvlm.family,
    "smolvlm": smolvlm.family,
    "glm_ocr": glm_ocr.family,
    "paddleocr_vl": paddleocr_vl.family,
    "lighton_ocr": mistral3.family,
    "mistral3": mistral3.family,
    **dict.fromkeys(TEXT_MODELS, text_family),
}


def family_of(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.model_type
    if model_type == SPEECH_MODEL:
        raise LoadError(
            f"{checkpoint.name} is a speech model. Use load, speak or serve, which can quantize it."
        )
    if model_type not in FAMILIES:
        raise LoadError(
            f"{checkpoint.name} has model_type {model_type!r}, which is not supported. "
            f"fastlook runs: {', '.join(FAMILIES)}."
        )
    try:
        return FAMILIES[model_type](checkpoint)
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise LoadError(
            f"config.json or preprocessor_config.json of {checkpoint.name} holds a value of the wrong kind "
            f"({error!r}). Compare them with its base model's."
        ) from error
