"""The tiny recipes of the families that read documents."""

_QWENS = {"image_token": "<|image_pad|>"}
_ROW_ENDS = {
    "image_token": "<image>",
    "image_break_token": "<global-img>",
    "image_end_token": "<|vision_end|>",
}
# What their processors read from the tokenizer.
IMAGE_TOKENS = {
    "glm_ocr": _QWENS | {"video_token": "<|video_pad|>"},
    "paddleocr_vl": _QWENS,
    "lighton_ocr": _ROW_ENDS,
}


def ocr_recipes(text, token_id):
    rotary = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 6, 6]}}
    start, image, end = (token_id(f"<|{name}|>") for name in ("vision_start", "image_pad", "vision_end"))
    widths = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 14}
    tower = widths | {"num_hidden_layers": 3, "num_attention_heads": 2}

    def glm_ocr():
        config = {
            "model_type": "glm_ocr",
            "text_config": text("glm_ocr_text", head_dim=32, **rotary),
            "vision_config": widths | {"depth": 3, "num_heads": 2, "out_hidden_size": 128},
            "image_token_id": image,
            "image_start_token_id": start,
            "image_end_token_id": end,
        }
        size = {"shortest_edge": 8 * 28**2, "longest_edge": 256 * 28**2}
        images = {"image_processor_type": "Glm46VImageProcessor", "size": size}
        return config, images, {"processor_class": "Glm46VProcessor"}

    def paddleocr_vl():
        config = {
            "model_type": "paddleocr_vl",
            "text_config": text("paddleocr_vl_text", head_dim=32, tie_word_embeddings=False, **rotary),
            "vision_config": tower | {"image_size": 90},
            "image_token_id": image,
            "vision_start_token_id": start,
            "vision_end_token_id": end,
            "tie_word_embeddings": False,
        }
        pixels = {"min_pixels": 4 * 28**2, "max_pixels": 128 * 28**2}
        images = {"image_processor_type": "PaddleOCRVLImageProcessor", **pixels}
        return config, images, {"processor_class": "PaddleOCRVLProcessor"}

    def pixtral(model_type, language_model, processor):
        config = {
            "model_type": model_type,
            "text_config": language_model,
            "vision_config": tower | {"model_type": "pixtral", "image_size": 224},
            "image_token_id" if model_type == "lighton_ocr" else "image_token_index": token_id("<image>"),
            "tie_word_embeddings": model_type == "lighton_ocr",
        }
        images = {
            "image_processor_type": "PixtralImageProcessor",
            "size": {"longest_edge": 224},
            "patch_size": 28,
        }
        return config, images, processor | {"patch_size": 14, "spatial_merge_size": 2}

    return {
        "glm_ocr": glm_ocr,
        "paddleocr_vl": paddleocr_vl,
        "lighton_ocr": lambda: pixtral(
            "lighton_ocr", text("qwen3", head_dim=32), {"processor_class": "LightOnOcrProcessor"}
        ),
        "mistral3": lambda: pixtral(
            "mistral3",
            text("mistral", sliding_window=None),
            {"processor_class": "PixtralProcessor", **_ROW_ENDS},
        ),
    }
