"""PaddleOCR-VL: SigLIP's blocks in Qwen's way of seeing, before a small ERNIE."""

from dataclasses import replace

from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._models.families.qwen2_vl import QwenVision, sectioned_axes
from fastlook._models.family import Encoder, Family
from fastlook._models.layers.attention import AttentionConfig
from fastlook._models.layers.block import BlockConfig
from fastlook._models.layers.mlp import MLPConfig
from fastlook._models.text_models import read_decoder
from fastlook._models.vision.layers import load_norm, read_activation
from fastlook._models.vision.native_tower import Merge, Merger, NativeTower, NativeTowerConfig, rotary_base
from fastlook._models.vision.pixels import PixelSettings, check_image_settings
from fastlook._models.vision.tile_tower import NAMES
from fastlook._models.vision.transformer import TransformerConfig
from fastlook._ops.reference import Ops

_MERGER_EPS = 1e-5


class _Tower(NativeTower):
    aligns_corners = False

    def __init__(self, config: NativeTowerConfig, pixels: PixelSettings, root: Weights, ops: Ops) -> None:
        self._projector = root.find("model.projector", "mlp_AR", holding="pre_norm.weight")
        nestings = "visual.vision_model", "model.visual.vision_model"
        super().__init__(config, pixels, root.find(*nestings, holding="post_layernorm.weight"), ops)

    def _read_kernel(self, tower: Weights) -> Tensor:
        width, patch = self._config.transformer.width, self._config.patch
        return tower.tensor("embeddings.patch_embedding.weight", width, 3, patch, patch)[:, :, None]

    def _read_table(self, tower: Weights) -> Tensor:
        width, scope = self._config.transformer.width, tower.under("embeddings")
        table = scope.tensor("position_embedding.weight", self._config.table_side**2, width)
        return table + scope.tensor("patch_embedding.bias", width)

    def _load_merger(self, tower: Weights, gain: float) -> Merge:
        config, blocks = self._config, self._config.transformer
        norm = load_norm(tower, self._ops, "post_layernorm", blocks.width, blocks.eps * gain**2)
        config = replace(config, transformer=replace(blocks, eps=_MERGER_EPS))
        merger = Merger(config, self._projector, self._ops, blocks.width, 1.0)
        return lambda hidden: merger(norm(hidden))


class PaddleVision(QwenVision):
    usual_pixels = 384**2, 1536**2

    def _read_settings(self, checkpoint: Checkpoint) -> None:
        config, tower = checkpoint.config, self.tower
        ids = [config.vision_start_token_id, config.image_token_id, config.vision_end_token_id]
        self.placeholder = "".join(checkpoint.tokenizer.convert_ids_to_tokens(ids))
        check_image_settings(
            checkpoint,
            ("PaddleOCR",),
            patch_size=[tower.patch],
            merge_size=[tower.merge],
            temporal_patch_size=[1],
        )

    def _native_grid(self, width: int, height: int) -> tuple[int, int]:
        cell = self.tower.cell
        if height < cell:
            width, height = round(width * cell / height), cell
        if width < cell:
            width, height = cell, round(height * cell / width)
        return super()._native_grid(width, height)

    def load(self, weights: Weights, ops: Ops) -> Encoder:
        return self._encoder(_Tower(self.tower, self.pixels, weights, ops), ops)

    def weight_bytes(self, itemsize: int) -> int:
        return super().weight_bytes(itemsize) + 2 * self.tower.transformer.width * itemsize


def family(checkpoint: Checkpoint) -> Family:
    text, vision = checkpoint.config.text_config, checkpoint.config.vision_config
    sizes = vision.num_hidden_layers, vision.hidden_size, vision.intermediate_size, vision.num_attention_heads
    tower = NativeTowerConfig(
        transformer=TransformerConfig(
            NAMES, *sizes, read_activation(vision.hidden_act), vision.layer_norm_eps
        ),
        patch=vision.patch_size,
        merge=vision.spatial_merge_size,
        frames=1,
        out_width=text.hidden_size,
        rotary_base=rotary_base(vision),
        merger_names=("pre_norm", "linear_1", "linear_2"),
        table_side=vision.image_size // vision.patch_size,
    )
    decoder, bias = read_decoder(checkpoint, "qwen2", lambda _: sectioned_axes(text)), bool(text.use_bias)
    attention = decoder.blocks[0].mixer
    assert isinstance(attention, AttentionConfig)
    block = BlockConfig(
        replace(attention, qkv_bias=bias, output_bias=bias), MLPConfig(text.intermediate_size, bias=bias)
    )
    return Family(
        replace(decoder, blocks=(block,) * len(decoder.blocks)),
        PaddleVision(checkpoint, tower),
        body_prefixes=("model", "model.language_model"),
    )
