"""EAGLE-3: one block over three of the model's states and the next token, with a vocabulary of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastlook._checkpoint.metadata import parse_config
from fastlook._checkpoint.weights import WeightSource
from fastlook._models.decoder import Decoder, DecoderConfig
from fastlook._models.drafts.head import ChainedHead
from fastlook._models.family import Family
from fastlook._models.layers.attention import AttentionConfig
from fastlook._models.layers.block import Block, BlockConfig
from fastlook._models.layers.loader import Loader, Projection
from fastlook._models.layers.mlp import MLPConfig
from fastlook._models.layers.rotary import read_rotary
from fastlook._ops.types import Batch, LinearSpec


class Eagle3Head(ChainedHead):
    def __init__(self, name: str, source: WeightSource, raw: dict[str, Any], family: Family) -> None:
        model, own = family.decoder, raw.get("transformer_layer_config", raw)
        text = parse_config(own | {"model_type": "llama"}, name)
        rotary = read_rotary(text.rope_parameters, text.head_dim, text.max_position_embeddings)
        # A head that was trained on three position axes shares the model's. Any other counts its rows.
        self._has_axes = "mrope_section" in text.rope_parameters
        if self._has_axes:
            rotary = replace(rotary, axes=next(x.mixer.rotary for x in model.blocks if x.mixer.rotary).axes)
        self._attention = AttentionConfig(
            text.num_attention_heads, text.num_key_value_heads, text.head_dim, rotary
        )
        block = BlockConfig(self._attention, MLPConfig(text.intermediate_size))
        size, layers = raw.get("draft_vocab_size") or text.vocab_size, len(model.blocks)
        config = DecoderConfig(size, text.hidden_size, (block,), text.rms_norm_eps, model.max_positions)
        super().__init__(name, source, config, family)
        outputs = (raw.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids") or ()
        inputs = raw.get("eagle_aux_hidden_state_layer_ids") or [layer + 1 for layer in outputs]
        self.taps = tuple(inputs or (2, layers // 2, layers - 3))
        self.reads_features = raw.get("modal_type") == "VLM"
        self._norms_residual = bool(raw.get("norm_before_residual"))
        self._require("a hidden size of", text.hidden_size, model.hidden_size)
        self._require("a vocabulary of", text.vocab_size, model.vocab_size)
        self._require("rotary pairs numbering", len(rotary.frequencies), len(rotary.axes))
        self._require("layers numbering at least", max(*self.taps, layers), layers)

    def load(self, loader: Loader, model: Loader) -> None:
        config, weights, self._ops = self.config, loader.weights, loader.ops
        width, eps = config.hidden_size, config.norm_eps
        scope = replace(loader, weights=weights.find("midlayer", "layers.0", holding="hidden_norm.weight"))
        names = "input_layernorm", "post_attention_layernorm", "hidden_norm"
        group = self._reaches.index(self._attention.cache.reach)
        mixer = self._attention.load(scope, width, eps, group, inputs=2 * width)
        ffn = config.blocks[0].ffn.load(scope.under("mlp"), width)
        self._block = Block(mixer, ffn, tuple(scope.norm(name, width, eps) for name in names))
        self._rotary, self._norm = self._attention.rotary.on(weights.device), loader.norm("norm", width, eps)
        self._projection = loader.linear(Projection({"fc": width}, len(self.taps) * width))
        self._output = loader.linear(Projection({"lm_head": config.vocab_size}, width))
        self._token_ids = torch.arange(config.vocab_size, device=weights.device)
        if weights.has("d2t"):
            self._token_ids += replace(weights, dtype=torch.int64).tensor("d2t", config.vocab_size)
        self._token_ids.clamp_(0, self.family.decoder.vocab_size - 1)

    def absorb(
        self,
        model: Decoder,
        states: Tensor,
        following: Tensor,
        batch: Batch,
        cache: Sequence[Tensor],
        wanted: Tensor | None,
    ) -> Tensor:
        return self.step(
            self._ops.linear(states, self._projection, LinearSpec()), following, batch, cache, wanted
        )

    def step(
        self, state: Tensor, following: Tensor, batch: Batch, cache: Sequence[Tensor], wanted: Tensor | None
    ) -> Tensor:
        ops, block = self._ops, self._block
        table = ops.rotary_table(
            batch.positions if self._has_axes else batch.lengths[None] - 1, *self._rotary
        )
        normed = ops.rms_norm(state, block.norms[2])
        joined = torch.cat((ops.rms_norm(following, block.norms[0]), normed), dim=1)
        rows = [
            normed if self._norms_residual else state,
            block.mixer(ops, joined, None, table, cache[-1], batch),
        ]
        return block.finish_rows(ops, rows, wanted)

    def logits(self, state: Tensor) -> Tensor:
        own = self._ops.linear(state, self._output, LinearSpec(self._norm, logits=True))
        return own.new_full((len(own), self.family.decoder.vocab_size), -torch.inf).index_copy_(
            1, self._token_ids, own
        )
