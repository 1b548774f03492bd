"""DFlash: a few blocks that fill in a whole run of masked tokens at once, looking at the model's states."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastlook._checkpoint.metadata import parse_config
from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError
from fastlook._models.decoder import Decoder, DecoderConfig
from fastlook._models.drafts.head import Cursor, DraftHead
from fastlook._models.family import Family
from fastlook._models.layers.attention import AttentionConfig, SelfAttention
from fastlook._models.layers.loader import Loader, Projection
from fastlook._models.layers.rotary import read_rotary
from fastlook._models.text_models import TEXT_MODELS
from fastlook._ops.types import Batch, LinearSpec, Rotation


class DFlashHead(DraftHead):
    reads_tokens = False

    def __init__(self, name: str, source: WeightSource, raw: dict[str, Any], family: Family) -> None:
        model, text, own = family.decoder, parse_config(raw, name), raw | raw["dflash_config"]
        if own.get("conv_kernel_size") or own.get("is_causal") or set(text.layer_types) != {"full_attention"}:
            raise LoadError(
                f"{name} has sliding, causal or convolutional layers. fastlook runs plain DFlash."
            )
        rotary = read_rotary(text.rope_parameters, text.head_dim, text.max_position_embeddings)
        attention = AttentionConfig(text.num_attention_heads, text.num_key_value_heads, text.head_dim, rotary)
        blocks = tuple(TEXT_MODELS["qwen3"](text, attention))
        config = DecoderConfig(
            text.vocab_size, text.hidden_size, blocks, text.rms_norm_eps, model.max_positions
        )
        super().__init__(name, source, config, family)
        self.taps = tuple(layer + 1 for layer in own["target_layer_ids"])
        self.block_rows, self._mask_token = own.get("block_size", 16), own["mask_token_id"]
        self.draft_tokens = min(self.block_rows - 1, 7)
        self._embedding_scale = own.get("input_embedding_scale", 1.0)
        self._require("a hidden size of", text.hidden_size, model.hidden_size)
        self._require("a vocabulary of", text.vocab_size, model.vocab_size)
        self._require(
            "layers numbering",
            max(*self.taps, own.get("num_target_layers", len(model.blocks))),
            len(model.blocks),
        )

    def load(self, loader: Loader, model: Loader) -> None:
        width, eps = self.config.hidden_size, self.config.norm_eps
        self._output, self._blocks = self._load_output(model), self._load_blocks(loader)
        self._projection = loader.linear(Projection({"fc": width}, len(self.taps) * width))
        self._norms = [loader.norm(name, width, eps) for name in ("hidden_norm", "norm")]

    def absorb(
        self,
        model: Decoder,
        states: Tensor,
        following: Tensor,
        batch: Batch,
        cache: Sequence[Tensor],
        wanted: Tensor | None,
    ) -> Tensor:
        """Every block takes its keys and values from the same states."""
        ops, blocks = model.ops, self._blocks.blocks
        context = ops.linear(states, self._projection, LinearSpec())
        table = ops.rotary_table(batch.lengths[None] - 1, *self._blocks.rotaries[0])
        for block, pages in zip(blocks, cache[-len(blocks) :], strict=True):
            assert isinstance(block.mixer, SelfAttention)
            attention = block.mixer.attention
            rotation = Rotation(attention, table, pages, batch.slots[attention.group])
            ops.linear(context, attention.qkv, LinearSpec(self._norms[0], rotation=rotation))
        return context if wanted is None else context[wanted]

    def draft(
        self,
        model: Decoder,
        state: Tensor,
        cursor: Cursor,
        cache: Sequence[Tensor],
        choose: Callable[[Tensor], Tensor],
        count: int,
    ) -> list[Tensor]:
        ops, size = model.ops, self.block_rows
        batch = Batch(cursor.batch.fields[:, :, None].repeat(1, 1, size).flatten(1), cursor.batch.page_tables)
        cursor.advance(batch, size)
        batch.positions[0] = batch.lengths - 1
        batch.lengths.copy_(
            batch.lengths.view(-1, size)[:, -1:].repeat(1, size).flatten()
        )  # each sees its whole run
        # The paged kernel starts a block at every eighth row past the cached ones, which come before the run.
        torch.sub(batch.lengths, 1 + -(-size // 8) * 8, out=batch.cached)
        tokens = torch.nn.functional.pad(
            cursor.tokens[:, None], (0, size - 1), value=self._mask_token
        ).flatten()
        hidden = ops.embed(tokens, tokens, model.embedding, scale=self._embedding_scale)
        hidden = self._blocks.forward(hidden, batch, cache[-len(self.config.blocks) :])
        masked = hidden.unflatten(0, (-1, size))[:, 1 : count + 1].transpose(0, 1).flatten(0, 1).contiguous()
        logits = ops.linear(masked, self._output, LinearSpec(self._norms[1], logits=True))
        return [choose(each) for each in logits.split(len(state))]
