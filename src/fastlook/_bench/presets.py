"""Well-known models at their true shapes, with no weights to download."""

from dataclasses import replace
from typing import Any

from fastlook._bench.ocr_presets import OCR_PRESETS
from fastlook._bench.preset import CLIP_COLORS, EVEN_COLORS, Preset, chat_template, text_config


def _llava(kind: str, classes: tuple[str, str], text: dict[str, Any], template: str, **tiling: Any) -> Preset:
    tower = {
        "model_type": "clip_vision_model",
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 336,
        "patch_size": 14,
    }
    return Preset(
        config={
            "model_type": kind,
            "text_config": text | {"rms_norm_eps": 1e-5},
            "vision_config": tower,
            "image_token_index": 32000,
            "tie_word_embeddings": False,
            **tiling,
        },
        image_config={
            "image_processor_type": classes[0],
            "size": {"shortest_edge": 336},
            "crop_size": {"height": 336, "width": 336},
            "do_center_crop": True,
            "resample": 3,
            **CLIP_COLORS,
            **tiling,
        },
        processor_config={
            "processor_class": classes[1],
            "image_token": "<image>",
            "patch_size": 14,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        template=template,
        special_tokens={"<unk>": 0, "<s>": 1, "</s>": 2, "<image>": 32000, "<pad>": 32001},
        token_roles={"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"},
        adds_bos=True,
    )


def _smolvlm() -> Preset:
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    framing = ["<global-img>", *tiles, "<fake_token_around_image>", "<image>"]
    text = text_config("llama", 49280, 576, 1536, 30, (9, 3), head_dim=64, rms_norm_eps=1e-5)
    return Preset(
        config={
            "model_type": "idefics3",
            "text_config": text | {"max_position_embeddings": 8192, "rope_theta": 1e5, "pad_token_id": 2},
            "vision_config": {
                "hidden_size": 768,
                "intermediate_size": 3072,
                "num_hidden_layers": 12,
                "num_attention_heads": 12,
                "image_size": 512,
                "patch_size": 16,
            },
            "image_token_id": 49190,
            "pad_token_id": 2,
            "scale_factor": 4,
            "tie_word_embeddings": False,
        },
        image_config={
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 2048},
            "max_image_size": {"longest_edge": 512},
            "do_image_splitting": True,
            "resample": 1,
            **EVEN_COLORS,
        },
        processor_config={"processor_class": "Idefics3Processor", "image_seq_len": 64},
        template=chat_template(
            "{{ message.role | capitalize }}:PARTS<end_of_utterance>{{ '\\n' }}",
            image="<image>",
            reply="Assistant:",
            opening="<|im_start|>",
        ),
        special_tokens={"<|im_start|>": 1, "<|im_end|>": 2, "<end_of_utterance>": 49279}
        | {name: 49152 + offset for offset, name in enumerate(framing)},
        token_roles={
            "bos_token": "<|im_start|>",
            "eos_token": "<end_of_utterance>",
            "pad_token": "<|im_end|>",
        },
    )


def _qwen(
    config: dict[str, Any], pixels: tuple[int, int], colors: dict[str, Any], processor: str, opening: str = ""
) -> Preset:
    first = 248044 if config["model_type"].startswith("qwen3_5") else 151643
    ids = {"vision_start": first + 9, "vision_end": first + 10, "image": first + 12, "video": first + 13}
    return Preset(
        config=config | {f"{name}_token_id": token for name, token in ids.items()},
        image_config={
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": pixels[0], "longest_edge": pixels[1]},
            "patch_size": config["vision_config"]["patch_size"],
            "temporal_patch_size": 2,
            "merge_size": 2,
            **colors,
        },
        processor_config={"processor_class": processor},
        template=chat_template(
            "<|im_start|>{{ message.role + '\\n' }}PARTS<|im_end|>{{ '\\n' }}",
            image="<|vision_start|><|image_pad|><|vision_end|>",
            video="<|vision_start|><|video_pad|><|vision_end|>",
            reply="<|im_start|>assistant\n",
            opening=opening,
        ),
        special_tokens={
            "<|endoftext|>": first,
            "<|im_start|>": first + 1,
            "<|im_end|>": first + 2,
            "<|vision_start|>": ids["vision_start"],
            "<|vision_end|>": ids["vision_end"],
            "<|image_pad|>": ids["image"],
            "<|video_pad|>": ids["video"],
        },
        token_roles={"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
    )


def _qwen3_vl(text: dict[str, Any], tower: dict[str, Any], *, tied: bool) -> Preset:
    rotary = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    config = {
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text
        | {
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-6,
            "rope_theta": 5e6,
            "rope_scaling": rotary,
            "tie_word_embeddings": tied,
        },
        "vision_config": {"num_heads": 16}
        | tower
        | {
            "patch_size": 16,
            "num_position_embeddings": 2304,
            "out_hidden_size": text["hidden_size"],
        },
        "tie_word_embeddings": tied,
    }
    preset = _qwen(config, (65536, 16777216), EVEN_COLORS, "Qwen3VLProcessor")
    video = {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": 4096, "longest_edge": 25165824},
    }
    return replace(preset, processor_config=preset.processor_config | {"video_processor": video})


def _qwen3_5(
    hidden: int, inner: int, layers: int, heads: tuple[int, int, int], tower: dict[str, Any], **experts: int
) -> Preset:
    """`heads` are those of queries, of keys, and of the recurrent layers' values."""
    text = text_config(
        f"qwen3_5{'_moe' * bool(experts)}_text", 248320, hidden, inner, layers, heads[:2], **experts
    )
    base = _qwen3_vl(text, tower | {"deepstack_visual_indexes": []}, tied=hidden < 2048)
    rotary = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    }
    text |= {"head_dim": 256, "max_position_embeddings": 262144, "rope_parameters": rotary}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": heads[2]}
    return replace(base, config=base.config | {"text_config": text})


def _gemma4(text: dict[str, Any], period: int, tower: dict[str, Any]) -> Preset:
    """Every `period`-th layer is global."""
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    roles = {"pad": ("<pad>", 0), "eos": ("<eos>", 1), "bos": ("<bos>", 2), "boi": ("<|image>", 255999)}
    roles |= {"image": ("<|image|>", 258880), "eoi": ("<image|>", 258882), "audio": ("<|audio|>", 258881)}
    roles |= {"boa": ("<|audio>", 256000), "eoa": ("<audio|>", 258883)}
    text = text | {
        "layer_types": kinds * (text["num_hidden_layers"] // period),
        "final_logit_softcapping": 30.0,
    }
    return Preset(
        config={"model_type": "gemma4", "text_config": text, "vision_config": tower},
        image_config={"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 280},
        processor_config={"processor_class": "Gemma4Processor"},
        template=chat_template(
            "<|turn>{{ message.role + '\\n' }}PARTS<turn|>{{ '\\n' }}",
            image="<|image|>",
            reply="<|turn>model\n",
            opening="<bos>",
        ),
        special_tokens=dict(roles.values()) | {"<|turn>": 105, "<turn|>": 106, "<|video|>": 258884},
        token_roles={f"{role}_token": token for role, (token, _) in roles.items()},
    )


def _small_gemma4(hidden: int, inner: int, layers: int, kv_heads: int, period: int, **rest: Any) -> Preset:
    text = text_config("gemma4_text", 262144, hidden, inner, layers, (8, kv_heads), **rest)
    own = text_config("gemma4_text", 262144, 256, 2048, 4, (4, kv_heads), num_kv_shared_layers=4)
    own |= {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    assistant = {"model_type": "gemma4_assistant", "text_config": own, "backbone_hidden_size": hidden}
    preset = _gemma4(text, period, {"num_hidden_layers": 16, "use_clipped_linears": True})
    return replace(preset, drafters={"assistant": assistant | {"use_ordered_embeddings": True}})


def _large_gemma4(hidden: int, inner: int, layers: int, heads: int, **rest: Any) -> Preset:
    text = text_config("gemma4_text", 262144, hidden, inner, layers, (heads, heads // 2), **rest)
    text |= {"attention_k_eq_v": True, "num_global_key_value_heads": heads // 8, "sliding_window": 1024}
    text |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    tower = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "standardize": True}
    tower |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}
    return _gemma4(text | {"max_position_embeddings": 262144}, 6, tower)


def _qwen2_5_vl() -> Preset:
    config = {
        "model_type": "qwen2_5_vl",
        "text_config": text_config("qwen2_5_vl_text", 152064, 3584, 18944, 28, (28, 4))
        | {
            "max_position_embeddings": 128000,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        },
        "vision_config": {
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "num_heads": 16,
            "out_hidden_size": 3584,
            "patch_size": 14,
            "window_size": 112,
            "fullatt_block_indexes": [7, 15, 23, 31],
            "tokens_per_second": 2,
        },
        "tie_word_embeddings": False,
    }
    system = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    return _qwen(config, (3136, 12845056), CLIP_COLORS, "Qwen2_5_VLProcessor", system)


_LARGE_QWEN3_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "deepstack_visual_indexes": [8, 16, 24],
}
PRESETS = {
    "llava-next-7b": _llava(
        "llava_next",
        ("LlavaNextImageProcessor", "LlavaNextProcessor"),
        text_config("mistral", 32064, 4096, 14336, 32, (32, 8))
        | {"max_position_embeddings": 32768, "rope_theta": 1e6, "sliding_window": None},
        chat_template(
            "{% if message.role == 'assistant' %} PARTS</s>{% else %}[INST] PARTS [/INST]{% endif %}",
            image="<image>\n",
            reply="",
        ),
        image_grid_pinpoints=[[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]],
    ),
    "llava-1.5-7b": _llava(
        "llava",
        ("CLIPImageProcessor", "LlavaProcessor"),
        text_config("llama", 32064, 4096, 11008, 32, (32, 32), max_position_embeddings=4096),
        chat_template("{{ message.role | upper }}: PARTS{{ ' ' }}", image="<image>\n", reply="ASSISTANT:"),
    ),
    "smolvlm-256m": _smolvlm(),
    "qwen3-vl-8b": _qwen3_vl(
        text_config("qwen3_vl_text", 151936, 4096, 12288, 36, (32, 8)), _LARGE_QWEN3_TOWER, tied=False
    ),
    "qwen3-vl-30b-a3b": _qwen3_vl(
        text_config("qwen3_vl_moe_text", 151936, 2048, 6144, 48, (32, 4))
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        _LARGE_QWEN3_TOWER,
        tied=False,
    ),
    "qwen3-vl-2b": _qwen3_vl(
        text_config("qwen3_vl_text", 151936, 2048, 6144, 28, (16, 8)),
        {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "deepstack_visual_indexes": [5, 11, 17],
        },
        tied=True,
    ),
    "qwen2.5-vl-7b": _qwen2_5_vl(),
    "qwen3.5-0.8b": _qwen3_5(
        1024,
        3584,
        24,
        (8, 2, 16),
        {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12},
    ),
    "qwen3.5-9b": _qwen3_5(4096, 12288, 32, (16, 4, 32), _LARGE_QWEN3_TOWER),
    "qwen3.5-27b": _qwen3_5(5120, 17408, 64, (24, 4, 48), _LARGE_QWEN3_TOWER),
    "qwen3.6-35b-a3b": _qwen3_5(
        2048, 512, 40, (16, 2, 32), _LARGE_QWEN3_TOWER, num_experts=256, num_experts_per_tok=8
    ),
    "gemma-4-e2b": _small_gemma4(1536, 6144, 35, 1, 5, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "gemma-4-e4b": _small_gemma4(2560, 10240, 42, 2, 6, num_kv_shared_layers=18),
    "gemma-4-26b-a4b": _large_gemma4(
        2816, 2112, 30, 16, enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704
    ),
    "gemma-4-31b": _large_gemma4(5376, 21504, 60, 32),
    **OCR_PRESETS,
}
