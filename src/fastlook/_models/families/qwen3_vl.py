"""Qwen3-VL: interleaved rotary axes, learned patch positions, and features for the first few layers.

Qwen3.5 has the same tower without those features.
"""

import math
from dataclasses import replace

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._models.families import qwen2_vl
from fastlook._models.families.qwen_video import Qwen3Video
from fastlook._models.family import Family
from fastlook._models.text_models import read_decoder

_NAMES = replace(qwen2_vl.NAMES, up=("mlp.linear_fc1",), down="mlp.linear_fc2")


def family(checkpoint: Checkpoint) -> Family:
    vision, text = checkpoint.config.vision_config, checkpoint.config.text_config
    is_qwen3_5 = text.model_type.startswith("qwen3_5")
    deep = () if is_qwen3_5 else vision.deepstack_visual_indexes
    tower = replace(
        qwen2_vl.read_tower(
            vision, _NAMES, vision.hidden_size, vision.intermediate_size, vision.out_hidden_size
        ),
        merger_names=("norm", "linear_fc1", "linear_fc2"),
        table_side=math.isqrt(vision.num_position_embeddings),
        taps=tuple(block for block in deep if block < vision.depth),
    )
    # Pairs take time, height and width in turn. Once an axis has had its share, time takes its turns.
    shares = text.rope_parameters.get("mrope_section", (11, 11, 10) if is_qwen3_5 else (24, 20, 20))
    kind = {"qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}.get(text.model_type)
    return Family(
        read_decoder(checkpoint, kind, lambda n: [i % 3 * (i // 3 < shares[i % 3]) for i in range(n)]),
        qwen2_vl.QwenVision(checkpoint, tower, ("model.visual", "visual"), Qwen3Video(checkpoint, tower)),
        body_prefixes=("model.language_model", "model"),
    )
