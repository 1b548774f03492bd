"""Models that read documents, and Mistral Small, which has LightOnOCR's tower."""

from typing import Any

from fastlook._bench.preset import CLIP_COLORS, EVEN_COLORS, Preset, chat_template, text_config


def _three_axes(theta: float) -> dict[str, Any]:
    rotary = {"rope_type": "default", "rope_theta": theta, "mrope_section": [16, 24, 24]}
    return {
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": rotary,
    }


def _glm_ocr() -> Preset:
    ids = {"image_start": 59256, "image_end": 59257, "image": 59280, "video": 59281}
    ids |= {"video_start": 59258, "video_end": 59259}
    names = "<|begin_of_image|> <|end_of_image|> <|image|> <|video|> <|begin_of_video|> <|end_of_video|>"
    tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "patch_size": 14}
    return Preset(
        config={
            "model_type": "glm_ocr",
            "text_config": text_config("glm_ocr_text", 59392, 1536, 4608, 16, (16, 8), **_three_axes(1e4)),
            "vision_config": tower | {"out_hidden_size": 1536},
            **{f"{name}_token_id": token for name, token in ids.items()},
        },
        image_config={
            "image_processor_type": "Glm46VImageProcessor",
            "size": {"shortest_edge": 12544, "longest_edge": 9633792},
            **CLIP_COLORS,
        },
        processor_config={"processor_class": "Glm46VProcessor"},
        template=chat_template(
            "<|{{ message.role }}|>{{ '\\n' }}PARTS",
            image="<|begin_of_image|><|image|><|end_of_image|>",
            reply="<|assistant|>\n",
            opening="[gMASK]<sop>",
        ),
        special_tokens=dict(zip(names.split(), ids.values(), strict=True))
        | {
            "<|endoftext|>": 59246,
            "[gMASK]": 59248,
            "<sop>": 59250,
            "<|user|>": 59253,
            "<|assistant|>": 59254,
        },
        token_roles={"eos_token": "<|user|>", "pad_token": "<|endoftext|>"},
    )


def _paddleocr_vl() -> Preset:
    text = text_config("paddleocr_vl_text", 103424, 1024, 3072, 18, (16, 2), **_three_axes(5e5))
    tower = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "image_size": 384}
    image = {"<|IMAGE_START|>": 101305, "<|IMAGE_PLACEHOLDER|>": 100295, "<|IMAGE_END|>": 101306}
    return Preset(
        config={
            "model_type": "paddleocr_vl",
            "text_config": text | {"tie_word_embeddings": False},
            "vision_config": tower | {"num_attention_heads": 16, "patch_size": 14},
            "tie_word_embeddings": False,
        },
        image_config={
            "image_processor_type": "PaddleOCRVLImageProcessor",
            "min_pixels": 112896,
            "max_pixels": 1003520,
            **EVEN_COLORS,
        },
        processor_config={"processor_class": "PaddleOCRVLProcessor"},
        template=chat_template(
            "{{ message.role | capitalize }}: PARTS{{ '\\n' }}",
            image="".join(image),
            reply="Assistant:\n",
            opening="<|begin_of_sentence|>",
        ),
        special_tokens=image | {"<unk>": 0, "</s>": 2, "<|begin_of_sentence|>": 100273},
        token_roles={"eos_token": "</s>", "pad_token": "<unk>", "image_token": "<|IMAGE_PLACEHOLDER|>"},
    )


_PIXTRAL = {
    "model_type": "pixtral",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "hidden_act": "silu",
    "image_size": 1540,
    "patch_size": 14,
}
_PIXTRAL_IMAGES: dict[str, Any] = {
    "image_processor_type": "PixtralImageProcessor",
    "size": {"longest_edge": 1540},
}
_PIXTRAL_IMAGES |= {"patch_size": 14, **CLIP_COLORS}
_MERGING = {"patch_size": 14, "spatial_merge_size": 2}


def _lighton_ocr() -> Preset:
    text = text_config("qwen3", 151936, 1024, 3072, 28, (16, 8), head_dim=128, rope_theta=1e6)
    roles = {
        "pad": ("<|endoftext|>", 151643),
        "eos": ("<|im_end|>", 151645),
        "image": ("<|image_pad|>", 151655),
    }
    roles |= {"image_end": ("<|vision_end|>", 151653), "image_break": ("<|vision_pad|>", 151654)}
    return Preset(
        config={
            "model_type": "lighton_ocr",
            "text_config": text | {"max_position_embeddings": 16384},
            "vision_config": _PIXTRAL,
        },
        image_config=_PIXTRAL_IMAGES,
        processor_config={"processor_class": "LightOnOcrProcessor", **_MERGING},
        template=chat_template(
            "<|im_start|>{{ message.role + '\\n' }}PARTS<|im_end|>{{ '\\n' }}",
            image="<|image_pad|>",
            reply="<|im_start|>assistant\n",
        ),
        special_tokens=dict(roles.values()) | {"<|im_start|>": 151644},
        token_roles={f"{role}_token": token for role, (token, _) in roles.items()},
    )


def _mistral_small() -> Preset:
    text = text_config("mistral", 131072, 5120, 32768, 40, (32, 8), head_dim=128, rope_theta=1e9)
    return Preset(
        config={
            "model_type": "mistral3",
            "text_config": text
            | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "sliding_window": None},
            "vision_config": _PIXTRAL,
            "tie_word_embeddings": False,
        },
        image_config=_PIXTRAL_IMAGES,
        processor_config={"processor_class": "PixtralProcessor", **_MERGING},
        template=chat_template(
            "{% if message.role == 'assistant' %}PARTS</s>{% else %}[INST]PARTS[/INST]{% endif %}",
            image="[IMG]",
            reply="",
            opening="<s>",
        ),
        special_tokens={"<s>": 1, "</s>": 2, "[INST]": 3, "[/INST]": 4, "<pad>": 11}
        | {"[IMG]": 10, "[IMG_BREAK]": 12, "[IMG_END]": 13},
        token_roles={"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"},
    )


OCR_PRESETS = {
    "glm-ocr": _glm_ocr(),
    "paddleocr-vl": _paddleocr_vl(),
    "lighton-ocr-2": _lighton_ocr(),
    "mistral-small-24b": _mistral_small(),
}
