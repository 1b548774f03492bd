"""Mistral 3 and LightOnOCR: Pixtral's tower, which sees an image whole. Only Mistral marks its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._errors import LoadError
from fastlook._media.picture import ImagePlan
from fastlook._models.family import Encoder, Family, Sliced, Vision
from fastlook._models.layers.rotary import plain_frequencies
from fastlook._models.text_models import read_decoder
from fastlook._models.vision.layers import Projector, aligned, load_linear, load_norm, read_activation
from fastlook._models.vision.native_tower import Merge, NativeTower, NativeTowerConfig, rotary_base
from fastlook._models.vision.pixels import (
    CANVAS_BYTES,
    CLIP_STATISTICS,
    check_image_settings,
    cut_tiles,
    read_pixel_settings,
)
from fastlook._models.vision.transformer import BlockNames, TransformerConfig
from fastlook._ops.reference import Ops

_NAMES = BlockNames(
    blocks="transformer.layers",
    norms=("attention_norm", "ffn_norm"),
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    output="attention.o_proj",
    up=("feed_forward.gate_proj", "feed_forward.up_proj"),
    down="feed_forward.down_proj",
)
_EPS = 1e-5


@dataclass(frozen=True)
class GridPlan(ImagePlan):
    columns: int  # in tokens
    size: tuple[int, int]  # in pixels. The tower sees a last odd row or column of patches, but no token does


class _Tower(NativeTower):
    """Gives a row for each patch, which is still scaled by `gain`."""

    def _read_kernel(self, tower: Weights) -> Tensor:
        width, patch = self._config.transformer.width, self._config.patch
        return tower.tensor("patch_conv.weight", width, 3, patch, patch)[:, :, None]

    def _pair_frequencies(self) -> Tensor:
        frequencies = plain_frequencies(self._config.rotary_base, self._config.transformer.head_dim)
        return torch.cat((frequencies[::2], frequencies[1::2]))

    def _load_merger(self, tower: Weights, gain: float) -> Merge:
        width = self._config.transformer.width
        self._first_norm = load_norm(tower, self._ops, "ln_pre", width, _EPS * gain**2, rms=True)
        return lambda hidden: hidden

    def _embed(self, pixels: Tensor, order: Tensor | None) -> Tensor:
        return self._first_norm(super()._embed(pixels, order)).mul_(self.gain)


class PixtralVision(Vision):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config, vision, saved = checkpoint.config, checkpoint.config.vision_config, checkpoint.image_config
        # Most of LightOn's checkpoints call themselves mistral3.
        self._is_lighton = "lighton" in f"{config.model_type} {config.architectures}".lower()
        layer = getattr(config, "vision_feature_layer", -1)
        if vision.model_type != "pixtral" or not isinstance(layer, int):
            raise LoadError(f"{checkpoint.name} must have a Pixtral tower and one vision_feature_layer.")
        depth, activation = layer % (vision.num_hidden_layers + 1), read_activation(vision.hidden_act)
        sizes = vision.hidden_size, vision.intermediate_size, vision.num_attention_heads
        blocks = TransformerConfig(_NAMES, depth, *sizes, activation, _EPS, rms=True, biased=False)
        self._text, self._merge = config.text_config, config.spatial_merge_size
        self.tower = NativeTowerConfig(blocks, vision.patch_size, 1, 1, blocks.width, rotary_base(vision))
        self._activation = read_activation(getattr(config, "projector_hidden_act", "gelu"))
        self._biased = getattr(config, "multimodal_projector_bias", False)
        self.image_token_id, self.token_patches = config.image_token_id, self._merge**2
        self.placeholder = checkpoint.tokenizer.convert_ids_to_tokens(self.image_token_id)
        self.pixels = read_pixel_settings(saved, CLIP_STATISTICS)
        size, self._cell = saved.get("size") or {"longest_edge": 1024}, self._merge * vision.patch_size
        self._most = [size.get("longest_edge") or size[side] for side in ("width", "height")]
        self._step, self._row_ends = self._cell, list[int]()
        if self._is_lighton:
            step = saved.get("patch_size") or self._cell
            self._step = step["height"] if isinstance(step, dict) else step
        else:
            for name, usual in (("image_break_token", "[IMG_BREAK]"), ("image_end_token", "[IMG_END]")):
                self._row_ends.append(
                    checkpoint.tokenizer.get_added_vocab()[checkpoint.processor_config.get(name, usual)]
                )
        check_image_settings(checkpoint, ("Pixtral",), do_resize=[True])

    def plan(self, width: int, height: int, max_tokens: int | None, images: int) -> GridPlan:
        cell, step = self._cell, self._step
        excess = max(width / self._most[0], height / self._most[1], 1)
        size = [max(math.ceil(math.floor(side / excess) / step) * step, cell) for side in (width, height)]
        if max_tokens is not None and (size[0] // cell) * (size[1] // cell) > (budget := max(max_tokens, 1)):
            excess = math.sqrt(size[0] * size[1] / budget)
            size = [min(max(math.floor(side / excess), 1), budget) * cell for side in size]
        return GridPlan((size[0] // cell) * (size[1] // cell), size[0] // cell, (size[0], size[1]))

    def expand(self, plan: ImagePlan) -> Sequence[tuple[int, int]]:
        assert isinstance(plan, GridPlan)
        if not self._row_ends:
            return super().expand(plan)
        row, (between, last) = (self.image_token_id, plan.columns), self._row_ends
        return [row, (between, 1)] * (plan.tokens // plan.columns - 1) + [row, (last, 1)]

    def shrink(self, ops: Ops, pixels: Tensor, plan: GridPlan) -> Tensor:
        return ops.resize(pixels, *plan.size, self.pixels.filter)

    def load(self, weights: Weights, ops: Ops) -> Encoder:
        names = ["vision_tower", "multi_modal_projector"], ["vision_encoder", "vision_projection"]
        towers, projectors = zip(*(reversed(names) if self._is_lighton else names), strict=True)
        scope = weights.find(*towers, *(f"model.{name}" for name in towers), holding="patch_conv.weight")
        tower = _Tower(self.tower, self.pixels, scope, ops)
        scope = weights.find(*projectors, *(f"model.{name}" for name in projectors), holding="norm.weight")
        width, out, merge, patch = self.tower.out_width, self._text.hidden_size, self._merge, self.tower.patch
        norm = load_norm(scope, ops, "norm", width, self._text.rms_norm_eps * tower.gain**2, rms=True)
        join = load_linear(
            scope, ops, ["patch_merger.merging_layer"], (width, width * merge**2), biased=False
        )
        first, second = (
            load_linear(scope, ops, [name], (out, columns), biased=self._biased)
            for name, columns in (("linear_1", width), ("linear_2", out))
        )
        projector = Projector(ops, first, self._activation, second)

        def project(patches: Tensor, plan: GridPlan) -> Tensor:
            grid = norm(patches).view(-1, plan.size[0] // patch, width)
            cells = cut_tiles(grid[: len(grid) // merge * merge, : plan.columns * merge], merge)
            return projector(ops.matmul(cells.permute(0, 3, 1, 2).flatten(1), join))[None]

        def encode(images: Sequence[tuple[np.ndarray, ImagePlan]]) -> Sliced[list[Tensor]]:
            plans = [plan for _, plan in images if isinstance(plan, GridPlan)]
            canvases = [
                self.shrink(ops, ops.place_pixels(pixels), plan)
                for (pixels, _), plan in zip(images, plans, strict=True)
            ]
            seen = yield from tower(canvases)
            return [project(patches[0], plan) for patches, plan in zip(seen, plans, strict=True)]

        return encode

    def weight_bytes(self, itemsize: int) -> int:
        width, out = self.tower.out_width, self._text.hidden_size
        ends = width * (aligned(3 * self.tower.patch**2) + 2 + width * self._merge**2)
        return (self.tower.transformer.parameters + ends + out * (width + out + 2 * self._biased)) * itemsize

    def working_bytes(self, max_tokens: int, itemsize: int) -> int:
        columns, rows = (math.ceil(side / self._cell) for side in self._most)
        cells = min(max_tokens + columns + rows, columns * rows)
        features = 3 * cells * self._text.hidden_size * itemsize
        return CANVAS_BYTES + self.tower.working_bytes(cells * self.token_patches, itemsize) + features


def family(checkpoint: Checkpoint) -> Family:
    return Family(
        read_decoder(checkpoint),
        PixtralVision(checkpoint),
        body_prefixes=("language_model.model", "model.language_model"),
        head_prefixes=("language_model", ""),
    )
