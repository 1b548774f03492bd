"""Gemma 3: sandwich norms, sliding layers between global ones, and one SigLIP tile that sees itself whole."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._errors import LoadError
from fastlook._media.picture import ImagePlan
from fastlook._models.decoder import DecoderConfig
from fastlook._models.families.llava import TOWER_PREFIXES
from fastlook._models.family import Encoder, Family, Sliced, Vision
from fastlook._models.layers.attention import AttentionConfig
from fastlook._models.layers.mlp import MLPConfig
from fastlook._models.layers.rotary import read_rotary
from fastlook._models.layers.sandwich import SandwichConfig
from fastlook._models.text_models import check_counts, is_tied
from fastlook._models.vision.layers import load_norm, read_activation
from fastlook._models.vision.pixels import (
    CANVAS_BYTES,
    SIGLIP_STATISTICS,
    check_image_settings,
    read_pixel_settings,
    square,
)
from fastlook._models.vision.tile_tower import TileTower, read_tile_tower
from fastlook._ops.reference import Ops
from fastlook._ops.types import Norm


class Gemma3Vision(Vision):
    placeholder = "<start_of_image>"
    framed = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self.image_token_id = config.image_token_id
        self.tower = read_tile_tower(config.vision_config, clip=False)
        self.pixels = read_pixel_settings(checkpoint.image_config, SIGLIP_STATISTICS, "bilinear")
        self.two_way_rows = self._tokens = config.mm_tokens_per_image
        self.graph_tiles, self.token_patches = self.tower.graph_tiles, self.tower.tile_rows // self._tokens
        self._hidden: int = config.text_config.hidden_size
        size = square(self.tower.tile)
        check_image_settings(checkpoint, ("Gemma3",), size=size, do_resize=[True], do_pan_and_scan=[False])

    def plan(self, width: int, height: int, max_tokens: int | None, images: int) -> ImagePlan:
        return ImagePlan(self._tokens)

    def shrink(self, ops: Ops, pixels: Tensor, plan: ImagePlan) -> Tensor:
        return ops.resize(pixels, self.tower.tile, self.tower.tile, self.pixels.filter)

    def load(self, weights: Weights, ops: Ops) -> Encoder:
        scope = weights.find(*TOWER_PREFIXES, holding="embeddings.patch_embedding.weight")
        tower = TileTower(self.tower, self.pixels, scope, ops)
        width, eps, side = self.tower.transformer.width, self.tower.transformer.eps, round(self._tokens**0.5)
        last_norm = load_norm(scope, ops, "post_layernorm", width, eps)
        matrix = "mm_input_projection_weight"
        scope = weights.find("multi_modal_projector", "model.multi_modal_projector", holding=matrix)
        norm = Norm(scope.tensor("mm_soft_emb_norm.weight", width) + 1, eps)
        projection = ops.prepare(scope.tensor(matrix, width, self._hidden).T.contiguous())
        pool = self.tower.across // side

        def project(states: Tensor) -> Tensor:
            cells = last_norm(states.flatten(0, 1)).view(-1, pool, side, pool, width)
            return ops.matmul(ops.rms_norm(cells.mean((1, 3)).flatten(0, 1), norm), projection)

        def encode(images: Sequence[tuple[np.ndarray, ImagePlan]]) -> Sliced[list[Tensor]]:
            tiles = [self.shrink(ops, ops.place_pixels(x), plan)[None] for x, plan in images]
            return [features[None] for features in (yield from tower(tiles, project))]

        return encode

    def weight_bytes(self, itemsize: int) -> int:
        return (self.tower.parameters + self.tower.transformer.width * (self._hidden + 3)) * itemsize

    def working_bytes(self, max_tokens: int, itemsize: int) -> int:
        return CANVAS_BYTES + self.tower.working_bytes(1, itemsize)


def read_block(text: Any, kind: str, shape: Any) -> SandwichConfig:
    """`shape` has the sizes of this kind of layer's heads."""
    rotary = read_rotary(text.rope_parameters[kind], shape.head_dim, text.max_position_embeddings)
    attention = AttentionConfig(
        *(text.num_attention_heads, shape.num_key_value_heads, shape.head_dim, rotary),
        window=text.sliding_window if kind == "sliding_attention" else None,
        qk_norm=True,
        qkv_bias=text.attention_bias,
        output_bias=text.attention_bias,
    )
    return SandwichConfig(
        attention, MLPConfig(text.intermediate_size, read_activation(text.hidden_activation))
    )


def family_of_blocks(
    checkpoint: Checkpoint, blocks: list[SandwichConfig], vision: Vision | None, **rest: Any
) -> Family:
    text = checkpoint.config.get_text_config()
    check_counts(checkpoint, text)
    if text.use_bidirectional_attention in (True, "all"):
        raise LoadError(
            f"{checkpoint.name} is an encoder, whose tokens all see one another. It cannot generate."
        )
    decoder = DecoderConfig(
        *(text.vocab_size, text.hidden_size, tuple(blocks), text.rms_norm_eps, text.max_position_embeddings),
        tied_head=is_tied(checkpoint, text),
        embedding_scale=text.hidden_size**0.5,
        **rest,
    )
    prefixes = ("model.language_model", "language_model.model", "model")
    return Family(decoder, vision, prefixes, ("", "language_model"), overflows_float16=True)


def family(checkpoint: Checkpoint) -> Family:
    text = checkpoint.config.get_text_config()
    vision = None if text is checkpoint.config else Gemma3Vision(checkpoint)
    blocks = [read_block(text, kind, text) for kind in text.layer_types]
    changes: dict[str, Any] = {"scale": text.query_pre_attn_scalar**-0.5, "two_way": vision and "within"}
    blocks = [replace(block, mixer=replace(block.mixer, **changes)) for block in blocks]
    cap = None if vision else text.final_logit_softcapping  # as in transformers
    return family_of_blocks(checkpoint, blocks, vision, norm_offset=1, logit_cap=cap)
