"""Gemma 4: Gemma 3's blocks with wider global heads, shared keys, per-layer embeddings and experts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._media.picture import ImagePlan
from fastlook._media.video.clip import Pixels, Timeline
from fastlook._models.families import gemma3
from fastlook._models.family import Encoder, Family, Sliced, Vision
from fastlook._models.layers.experts import ExpertsConfig
from fastlook._models.layers.per_layer import PerLayerGateConfig
from fastlook._models.layers.sandwich import SandwichConfig
from fastlook._models.video import ClipPlan, Video, clock, video_settings
from fastlook._models.vision.gemma_towers import CellEmbedderConfig, PooledTowerConfig
from fastlook._models.vision.pixels import CANVAS_BYTES, check_image_settings, read_pixel_settings
from fastlook._ops.reference import Ops

BUDGETS = (70, 140, 280, 560, 1120)  # of tokens for a picture: those that the models were trained with
_STATISTICS = (0.0,) * 3, (1.0,) * 3


@dataclass(frozen=True)
class GridPlan(ImagePlan):
    columns: int  # in tokens
    rows: int


def _plan_for(width: int, height: int, cell: int, budget: int) -> GridPlan:
    growth = math.sqrt(budget * cell**2 / (height * width))
    columns, rows = (math.floor(growth * length / cell) for length in (width, height))
    if not columns or not rows:  # a strip
        columns, rows = (max(min(a // b, budget), 1) for a, b in ((width, height), (height, width)))
    return GridPlan(columns * rows, columns, rows)


class Gemma4Video(Video):
    """Each frame is a small picture after its time."""

    placeholder = "<|video|>"
    least_tokens = BUDGETS[0]

    def __init__(self, checkpoint: Checkpoint, cell: int) -> None:
        saved = video_settings(checkpoint)
        super().__init__(saved, read_pixel_settings(saved, _STATISTICS), fps=None, max_frames=32)
        self._cell, self._budget = cell, min(saved.get("max_soft_tokens", BUDGETS[0]), BUDGETS[-1])

    def plan(self, timeline: Timeline, indices: list[int], max_tokens: int | None) -> ClipPlan:
        fitting = [each for each in BUDGETS if max_tokens is None or each <= max_tokens]
        frame = _plan_for(*timeline.size, self._cell, min(self._budget, max(fitting, default=BUDGETS[0])))
        text = " ".join(f"{clock(index / timeline.rate)} <|image|>" for index in indices)
        size = frame.columns * self._cell, frame.rows * self._cell
        return ClipPlan(indices, size, [frame] * len(indices), text)

    def reads(self, frames: Pixels, plan: ImagePlan) -> bool:
        return isinstance(plan, GridPlan) and frames.shape[1] == plan.rows * self._cell


class Gemma4Vision(Vision):
    placeholder = "<|image|>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, vision, text = (
            checkpoint.config,
            checkpoint.config.vision_config,
            checkpoint.config.text_config,
        )
        self.image_token_id, self.blank_token = config.image_token_id, text.pad_token_id or 0
        self._borders = (config.boi_token_id, 1), (config.eoi_token_id, 1)
        self.two_way_rows = BUDGETS[-1] * (text.use_bidirectional_attention == "vision")
        kind = CellEmbedderConfig if config.model_type == "gemma4_unified" else PooledTowerConfig
        self.tower = kind.read(vision, text.hidden_size)
        self.token_patches, self._cell = self.tower.merge**2, self.tower.patch * self.tower.merge
        self.video = Gemma4Video(checkpoint, self._cell)
        saved = {"do_normalize": False, **checkpoint.image_config}
        self.pixels = read_pixel_settings(saved, _STATISTICS)
        self._budget: int = saved["max_soft_tokens"] if saved.get("max_soft_tokens") in BUDGETS else 280
        check_image_settings(
            checkpoint,
            ("Gemma4",),
            do_resize=[True],
            patch_size=[self.tower.patch],
            pooling_kernel_size=[self.tower.merge],
            max_soft_tokens=BUDGETS,
        )

    def plan(self, width: int, height: int, max_tokens: int | None, images: int) -> GridPlan:
        """A `max_tokens` above the checkpoint's own budget asks for more detail."""
        if max_tokens is None or max_tokens in BUDGETS:
            return _plan_for(width, height, self._cell, max_tokens or self._budget)
        plans = [_plan_for(width, height, self._cell, budget) for budget in BUDGETS]
        return next((plan for plan in reversed(plans) if plan.tokens <= max_tokens), plans[0])

    def expand(self, plan: ImagePlan) -> Sequence[tuple[int, int]]:
        return self._borders[0], (self.image_token_id, plan.tokens), self._borders[1]

    def shrink(self, ops: Ops, pixels: Tensor, plan: GridPlan) -> Tensor:
        return ops.resize(pixels, plan.columns * self._cell, plan.rows * self._cell, self.pixels.filter)

    def load(self, weights: Weights, ops: Ops) -> Encoder:
        tower = self.tower.load(self.pixels, weights.under("model"), ops)

        def canvas(pixels: np.ndarray, plan: Any) -> Tensor:
            if pixels.ndim == 4:
                return ops.upload(pixels[0])
            return self.shrink(ops, ops.place_pixels(pixels), plan)

        def encode(images: Sequence[tuple[np.ndarray, ImagePlan]]) -> Sliced[list[Tensor]]:
            features = yield from tower([canvas(*image) for image in images])
            return list(features[None].split([plan.tokens for _, plan in images], dim=1))

        return encode

    def weight_bytes(self, itemsize: int) -> int:
        return self.tower.parameters * itemsize

    def working_bytes(self, max_tokens: int, itemsize: int) -> int:
        return CANVAS_BYTES + self.tower.working_bytes(min(max_tokens, BUDGETS[-1]), itemsize)


def read_block(text: Any, layer: int, two_way: bool) -> SandwichConfig:
    block: Any = gemma3.read_block(text, text.layer_types[layer], text.per_layer_config[layer])
    shares = layer >= text.num_hidden_layers - text.num_kv_shared_layers
    is_sliding, activation = block.mixer.window is not None, block.ffn.activation
    layout = "q" if shares else "qk" if text.attention_k_eq_v and not is_sliding else "qkv"
    # As in transformers, where the two kinds of model build their masks differently.
    reach = "beyond" if "unified" in text.model_type else "within" if is_sliding else None
    experts = None
    if getattr(text, "enable_moe_block", False):
        experts = ExpertsConfig(
            text.num_experts,
            text.top_k_experts,
            text.moe_intermediate_size,
            activation=activation,
            scaled=True,
        )
    width = getattr(text, "hidden_size_per_layer_input", 0)
    return SandwichConfig(
        replace(block.mixer, scale=1.0, v_norm=True, layout=layout, two_way=reach if two_way else None),
        replace(block.ffn, width=block.ffn.width * (2 if shares and text.use_double_wide_mlp else 1)),
        experts=experts,
        per_layer=PerLayerGateConfig(width, activation) if width else None,
        scaled=True,
    )


def family(checkpoint: Checkpoint) -> Family:
    text = checkpoint.config.get_text_config()
    vision = Gemma4Vision(checkpoint) if getattr(checkpoint.config, "vision_config", None) else None
    two_way = bool(vision and vision.two_way_rows)
    blocks = [read_block(text, layer, two_way) for layer in range(text.num_hidden_layers)]
    width = getattr(text, "hidden_size_per_layer_input", 0)
    per_layer = (text.vocab_size_per_layer_input, width) if width else (0, 0)
    cap = text.final_logit_softcapping
    return gemma3.family_of_blocks(checkpoint, blocks, vision, per_layer_shape=per_layer, logit_cap=cap)
