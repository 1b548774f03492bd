"""The settings of each family's tiny checkpoint."""

import functools

from tests.support.ocr_recipes import ocr_recipes
from tests.support.tokens import BOS, EOS, IMAGE, PAD, SPECIAL_TOKENS, VOCAB_SIZE, token_id

TEXT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
VISION_FAMILIES = (
    *("llava", "llava_next", "idefics3", "smolvlm"),
    *("llava_onevision", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
)
VISION_FAMILIES += ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe", "gemma4_unified")
VISION_FAMILIES += ("glm_ocr", "paddleocr_vl", "lighton_ocr", "mistral3")
FAMILIES = TEXT_FAMILIES + VISION_FAMILIES
TEXT_FORMS = ("qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "gemma4_text", "gemma4_unified_text")

CONTEXT = 4096


def _text(model_type, **changes):
    return {
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "bos_token_id": token_id(BOS),
        "eos_token_id": token_id(EOS),
        "pad_token_id": token_id(PAD),
        **changes,
    }


def _tower(model_type, **changes):
    return {
        "model_type": model_type,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "image_size": 56,
        "patch_size": 14,
        **changes,
    }


def _llama():
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rotary = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 128, **scaling}
    return _text("llama", rope_parameters=rotary), None, None


def _mistral():
    return _text("mistral", sliding_window=24), None, None


def _qwen2():
    return _text("qwen2", use_sliding_window=True, sliding_window=24, max_window_layers=1), None, None


def _qwen3():
    return _text("qwen3", head_dim=64, tie_word_embeddings=True), None, None


EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def _qwen3_moe():
    return _text("qwen3_moe", head_dim=32, mlp_only_layers=[0], norm_topk_prob=False, **EXPERTS), None, None


def _llava():
    config = {
        "model_type": "llava",
        "text_config": _text("llama"),
        "vision_config": _tower("clip_vision_model"),
        "image_token_index": token_id(IMAGE),
    }
    images = {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 56},
        "crop_size": {"height": 56, "width": 56},
    }
    processor = {
        "processor_class": "LlavaProcessor",
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    return config, images, processor


def _llava_next():
    config, images, processor = _llava()
    grids = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]}
    return (
        config | grids | {"model_type": "llava_next", "text_config": _text("mistral", sliding_window=None)},
        images | grids | {"image_processor_type": "LlavaNextImageProcessor"},
        processor | {"processor_class": "LlavaNextProcessor"},
    )


def _idefics3(model_type="idefics3", name="Idefics3"):
    config = {
        "model_type": model_type,
        "text_config": _text("llama"),
        "vision_config": _tower(f"{model_type}_vision", image_size=32, patch_size=8, num_hidden_layers=2),
        "image_token_id": token_id(IMAGE),
        "pad_token_id": token_id(PAD),
        "scale_factor": 2,
    }
    images = {
        "image_processor_type": f"{name}ImageProcessor",
        "size": {"longest_edge": 128},
        "max_image_size": {"longest_edge": 32},
    }
    # SmolVLM's processor lays images out as Idefics3's does, and needs another package for its videos.
    return config, images, {"processor_class": "Idefics3Processor", "image_seq_len": 4}


def _llava_onevision():
    # 60 pixels hold four patches and a rest, as SigLIP's 384 hold 27.
    grids = {"image_grid_pinpoints": [[60 * y, 60 * x] for y in range(1, 5) for x in range(1, 5)]}
    features = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_4"}
    config = {
        "model_type": "llava_onevision",
        "text_config": _text("qwen2"),
        "vision_config": _tower("siglip_vision_model", image_size=60, vision_use_head=False),
        "image_token_index": token_id(IMAGE),
        "video_token_index": token_id("<video>"),
    }
    images = {"image_processor_type": "LlavaOnevisionImageProcessor", "size": {"height": 60, "width": 60}}
    processor = {"processor_class": "LlavaOnevisionProcessor", "num_image_tokens": 16}
    return config | grids | features, images | grids, processor | features


def _qwen_vl(model_type, name, patch, vision, sections, **text):
    rotary = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": sections}
    config = {
        "model_type": model_type,
        "text_config": _text(f"{model_type}_text", rope_parameters=rotary, **text),
        "vision_config": {"depth": 3, "num_heads": 2, "patch_size": patch, **vision},
        "image_token_id": token_id("<|image_pad|>"),
        "video_token_id": token_id("<|video_pad|>"),
        "vision_start_token_id": token_id("<|vision_start|>"),
        "vision_end_token_id": token_id("<|vision_end|>"),
    }
    cell = (2 * patch) ** 2
    images = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": patch,
        "size": {"shortest_edge": 4 * cell, "longest_edge": 128 * cell},
    }
    return config, images, {"processor_class": f"{name}Processor"}


def _qwen2_vl():
    return _qwen_vl("qwen2_vl", "Qwen2VL", 14, {"embed_dim": 32, "hidden_size": 128}, [4, 6, 6])


def _qwen2_5_vl():
    # The MLP's width is no multiple of 8, like the published 3,420.
    widths = {"hidden_size": 32, "intermediate_size": 60, "out_hidden_size": 128}
    windows = {"window_size": 56, "fullatt_block_indexes": [1]}
    return _qwen_vl("qwen2_5_vl", "Qwen2_5_VL", 14, widths | windows, [4, 6, 6])


def _qwen3_vl(model_type="qwen3_vl", **text):
    widths = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 128}
    vision = widths | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
    config, images, processor = _qwen_vl(
        model_type, "Qwen3VL", 16, vision, [6, 5, 5], head_dim=32, num_hidden_layers=3, **text
    )
    return config | {"tie_word_embeddings": True}, images, processor


def _qwen3_5(model_type="qwen3_5", **text):
    deltas = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    deltas |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    kinds = ["linear_attention", "full_attention", "linear_attention"]
    vision = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "out_hidden_size": 128,
        "num_position_embeddings": 36,
    }
    text |= deltas | {"head_dim": 64, "num_hidden_layers": 3, "layer_types": kinds}
    config, images, processor = _qwen_vl(model_type, "Qwen3VL", 16, vision, [3, 3, 2], **text)
    config["text_config"]["rope_parameters"]["partial_rotary_factor"] = 0.25
    return config, images, processor


def _qwen3_5_moe():
    return _qwen3_5("qwen3_5_moe", shared_expert_intermediate_size=64, **EXPERTS)


# Gemma's own special tokens follow the others.
GEMMA_TOKENS = {
    "gemma3": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    "gemma4": {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
}
_GEMMA_IDS = {
    f"{name}_token_id": token_id(SPECIAL_TOKENS[-1]) + at
    for at, name in enumerate(("boi", "eoi", "image"), 1)
}


def _gemma_text(model_type, kinds, **changes):
    layers = [{"s": "sliding_attention", "f": "full_attention"}[kind] for kind in kinds]
    shape = {"num_hidden_layers": len(layers), "layer_types": layers, "head_dim": 32, "sliding_window": 24}
    return _text(f"{model_type}_text", **shape, **changes)


def _gemma3():
    rotary = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    }
    config = {
        "model_type": "gemma3",
        "text_config": _gemma_text("gemma3", "sfs", query_pre_attn_scalar=20, rope_parameters=rotary),
        "vision_config": _tower("siglip_vision_model", image_size=80, patch_size=8, vision_use_head=False),
        "mm_tokens_per_image": 25,
        **{name.replace("_id", "_index"): token for name, token in _GEMMA_IDS.items()},
    }
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 80, "width": 80}}
    return config, images, {"processor_class": "Gemma3Processor", "image_seq_length": 25}


def _gemma4(model_type, name, kinds, vision, **text):
    text |= {"global_head_dim": 64, "final_logit_softcapping": 6.0}
    config = {
        "model_type": model_type,
        "text_config": _gemma_text(model_type, kinds, **text),
        "vision_config": {"patch_size": 4, **vision},
        **_GEMMA_IDS,
    }
    images = {"image_processor_type": f"{name}ImageProcessor", "patch_size": 4, "max_soft_tokens": 70}
    return config, images, {"processor_class": f"{name}Processor"}


_GEMMA4_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 60,
    "num_hidden_layers": 2,
    "position_embedding_size": 256,
}
_GEMMA4_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_LARGE_GEMMA4 = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}


def _small_gemma4():
    """Like E2B: shared keys, per-layer embeddings and a tower with bounds."""
    text = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    text |= {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCAB_SIZE}
    return _gemma4("gemma4", "Gemma4", "ssfsf", _GEMMA4_TOWER | {"use_clipped_linears": True}, **text)


def _gemma4_moe():
    experts = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
    tower = _GEMMA4_TOWER | {"standardize": True}
    return _gemma4(
        "gemma4", "Gemma4", "fsf", tower, hidden_size_per_layer_input=0, **experts, **_LARGE_GEMMA4
    )


def _gemma4_unified():
    embedder = {"mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80}
    return _gemma4("gemma4_unified", "Gemma4Unified", "sf", embedder, **_LARGE_GEMMA4)


# Each gives the settings of config.json, preprocessor_config.json and processor_config.json.
RECIPES = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "llava": _llava,
    "llava_next": _llava_next,
    "idefics3": _idefics3,
    "smolvlm": functools.partial(_idefics3, "smolvlm", "SmolVLM"),
    "llava_onevision": _llava_onevision,
    "qwen2_vl": _qwen2_vl,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": functools.partial(_qwen3_vl, "qwen3_vl_moe", **EXPERTS),
}
RECIPES |= {"qwen3_5": _qwen3_5, "qwen3_5_moe": _qwen3_5_moe, "gemma3": _gemma3}
RECIPES |= {"gemma4": _small_gemma4, "gemma4_moe": _gemma4_moe, "gemma4_unified": _gemma4_unified}
RECIPES |= ocr_recipes(_text, token_id)
RECIPES |= {
    name: lambda name=name: (RECIPES[name[:-5]]()[0]["text_config"], None, None) for name in TEXT_FORMS
}
