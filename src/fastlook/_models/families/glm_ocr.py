"""GLM-OCR: Qwen's way of seeing with normed heads and a gated merger, before blocks with four norms."""

from dataclasses import replace

from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._models.families import qwen2_vl
from fastlook._models.family import Encoder, Family
from fastlook._models.layers.attention import AttentionConfig
from fastlook._models.layers.mlp import MLPConfig
from fastlook._models.layers.sandwich import SandwichConfig
from fastlook._models.text_models import read_decoder
from fastlook._models.vision.layers import load_linear, load_norm
from fastlook._models.vision.native_tower import Merge, NativeTower
from fastlook._ops.reference import Ops

_NAMES = replace(
    qwen2_vl.NAMES,
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    head_norms=("attn.q_norm", "attn.k_norm"),
)
_NORM_NAMES = "input", "post_self_attn", "post_attention", "post_mlp"
_MERGER_GROWTH, _MERGER_EPS = 3, 1e-5


class _Tower(NativeTower):
    def _read_table(self, tower: Weights) -> Tensor:
        """It has no learned positions, so its table is the bias alone."""
        return tower.tensor("patch_embed.proj.bias", self._config.transformer.width)

    def _load_merger(self, tower: Weights, gain: float) -> Merge:
        config, blocks, ops = self._config, self._config.transformer, self._ops
        out, inner, scope = config.out_width, _MERGER_GROWTH * config.out_width, tower.under("merger")
        patch_norm = load_norm(tower, ops, "post_layernorm", blocks.width, blocks.eps * gain**2, rms=True)
        kernel = tower.tensor("downsample.weight", out, blocks.width, config.merge, config.merge)
        join = ops.prepare(kernel.permute(0, 2, 3, 1).flatten(1), tower.tensor("downsample.bias", out))
        first = load_linear(scope, ops, ["proj"], (out, out), biased=False)
        norm = load_norm(scope, ops, "post_projection_norm", out, _MERGER_EPS)
        up = load_linear(scope, ops, ["gate_proj", "up_proj"], (inner, out), biased=False)
        down = load_linear(scope, ops, ["down_proj"], (out, inner), biased=False)

        def merge(hidden: Tensor) -> Tensor:
            cells = ops.matmul(patch_norm(hidden).view(-1, config.cell_width), join)
            cells = ops.activate(norm(ops.matmul(cells, first)), "gelu")
            return ops.matmul(ops.gate(ops.matmul(cells, up), blocks.activation), down)

        return merge


class GlmVision(qwen2_vl.QwenVision):
    usual_pixels = 112**2, 15_000 * 28**2

    def _read_settings(self, checkpoint: Checkpoint) -> None:
        config, tower = checkpoint.config, self.tower
        ids = [config.image_start_token_id, config.image_token_id, config.image_end_token_id]
        self.placeholder = "".join(checkpoint.tokenizer.convert_ids_to_tokens(ids))
        # Its bounds count the pixels of every frame.
        self._min_pixels, self._max_pixels = (
            self._min_pixels // tower.frames,
            self._max_pixels // tower.frames,
        )
        self._check_patches(checkpoint, "Glm4")

    def _native_grid(self, width: int, height: int) -> tuple[int, int]:
        growth = max(self.tower.cell / min(width, height), 1)
        return super()._native_grid(int(width * growth), int(height * growth))

    def load(self, weights: Weights, ops: Ops) -> Encoder:
        scope = weights.find("model.visual", "visual", holding="patch_embed.proj.weight")
        return self._encoder(_Tower(self.tower, self.pixels, scope, ops), ops)

    def weight_bytes(self, itemsize: int) -> int:
        tower, out = self.tower, self.tower.out_width
        merger = tower.transformer.width + out * (tower.cell_width + 3 + out * (1 + 3 * _MERGER_GROWTH))
        return (tower.parameters - tower.merger_parameters + merger) * itemsize


def family(checkpoint: Checkpoint) -> Family:
    """Layers past `num_hidden_layers`, which predict further tokens, are not read."""
    text, vision = checkpoint.config.text_config, checkpoint.config.vision_config
    tower = qwen2_vl.read_tower(
        vision, _NAMES, vision.hidden_size, vision.intermediate_size, vision.out_hidden_size
    )
    blocks = replace(tower.transformer, rms=True, eps=vision.rms_norm_eps, biased=vision.attention_bias)
    decoder = read_decoder(checkpoint, "qwen2", lambda _: qwen2_vl.sectioned_axes(text, (8, 12, 12)))
    attention = decoder.blocks[0].mixer
    assert isinstance(attention, AttentionConfig)
    block = SandwichConfig(
        replace(attention, qkv_bias=False, interleaved=True),
        MLPConfig(text.intermediate_size, joined=True),
        norm_names=_NORM_NAMES,
    )
    return Family(
        replace(decoder, blocks=(block,) * len(decoder.blocks)),
        GlmVision(checkpoint, replace(tower, transformer=blocks, table_side=1)),
        body_prefixes=("model.language_model", "model"),
    )
