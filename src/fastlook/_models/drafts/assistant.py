"""Gemma 4's assistants: a few narrow blocks that read the model's own keys and values, and keep none."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastlook._checkpoint.metadata import parse_config
from fastlook._checkpoint.weights import WeightSource
from fastlook._models.decoder import Decoder, DecoderConfig
from fastlook._models.drafts.head import Cursor, DraftHead
from fastlook._models.families.gemma4 import read_block
from fastlook._models.family import Family
from fastlook._models.layers.loader import Loader, Projection
from fastlook._ops.types import Batch, LinearSpec
from fastlook._quant.scheme import Scheme


class AssistantHead(DraftHead):
    absorbs = reads_tokens = False
    draft_tokens = 4

    def __init__(self, name: str, source: WeightSource, raw: dict[str, Any], family: Family) -> None:
        model, own = family.decoder, parse_config(raw, name)
        text = own.get_text_config()
        blocks = tuple(read_block(text, layer, two_way=False) for layer in range(text.num_hidden_layers))
        config = DecoderConfig(
            text.vocab_size, text.hidden_size, blocks, text.rms_norm_eps, model.max_positions
        )
        if any(spec.dtype for spec in model.caches):
            config = config.with_fp8_cache()
        super().__init__(name, source, replace(config, tied_head=own.tie_word_embeddings), family)
        self.taps = (len(model.blocks),)
        self._clusters = (
            (own.num_centroids, own.centroid_intermediate_top_k) if own.use_ordered_embeddings else None
        )
        self._require("a hidden size of", own.backbone_hidden_size, model.hidden_size)
        self._require("a vocabulary of", text.vocab_size, model.vocab_size)
        shapes = (
            sorted({block.mixer.cache.page_shape for block in each}) for each in (config.blocks, model.blocks)
        )
        self._require("pages of keys shaped", *shapes)
        owners = {block.mixer.cache.reach: index for index, block in enumerate(model.blocks)}
        self._require(
            "windows of", {block.mixer.cache.reach.window for block in blocks}, {x.window for x in owners}
        )
        self._layers = [owners[block.mixer.cache.reach] for block in blocks]

    def weight_bytes(self, itemsize: int, scheme: Scheme | None) -> int:
        config = self.config
        rows = config.vocab_size + 3 * self.family.decoder.hidden_size
        return config.packed_bytes(itemsize, None) + rows * config.hidden_size * itemsize

    def load(self, loader: Loader, model: Loader) -> None:
        loader = replace(loader, quantizer=None)  # too small to gain
        config, weights, wide = self.config, loader.weights, self.family.decoder.hidden_size
        width, self._blocks = config.hidden_size, self._load_blocks(loader.under("model"))
        self._norm = loader.norm("model.norm", width, config.norm_eps)
        self._narrow = loader.linear(Projection({"pre_projection": width}, 2 * wide))
        self._widen = loader.linear(Projection({"post_projection": wide}, width))
        self._table = weights.tensor(
            f"{'model.embed_tokens' if config.tied_head else 'lm_head'}.weight", config.vocab_size, width
        )
        if self._clusters:
            self._output = loader.linear(Projection({"masked_embedding.centroids": self._clusters[0]}, width))
            order = replace(weights, dtype=torch.int64).tensor(
                "masked_embedding.token_ordering", config.vocab_size
            )
            self._members = order.clamp(0, config.vocab_size - 1).view(self._clusters[0], -1)
        else:
            self._output = loader.ops.prepare(self._table)

    def absorb(
        self,
        model: Decoder,
        states: Tensor,
        following: Tensor,
        batch: Batch,
        cache: Sequence[Tensor],
        wanted: Tensor | None,
    ) -> Tensor:
        return states

    def draft(
        self,
        model: Decoder,
        state: Tensor,
        cursor: Cursor,
        cache: Sequence[Tensor],
        choose: Callable[[Tensor], Tensor],
        count: int,
    ) -> list[Tensor]:
        assert model.head
        ops, tokens, layers = model.ops, [cursor.tokens], [cache[index] for index in self._layers]
        cursor.batch.positions.add_(1)  # every draft takes the newest token's place
        state = ops.rms_norm(state, model.head.norm)
        while True:
            joined = torch.cat((model.embed(tokens[-1], tokens[-1]), state), dim=1)
            hidden = self._blocks.forward(
                ops.linear(joined, self._narrow, LinearSpec()), cursor.batch, layers
            )
            logits = ops.linear(hidden, self._output, LinearSpec(self._norm, logits=True))
            tokens.append(
                choose(
                    self._within_clusters(logits, ops.rms_norm(hidden, self._norm))
                    if self._clusters
                    else logits
                )
            )
            if len(tokens) > count:
                return tokens[1:]
            state = ops.linear(hidden, self._widen, LinearSpec(self._norm))

    def _within_clusters(self, scores: Tensor, hidden: Tensor) -> Tensor:
        assert self._clusters
        candidates = self._members[scores.topk(self._clusters[1], sorted=False).indices].flatten(1)
        logits = torch.bmm(self._table[candidates], hidden[:, :, None])[..., 0].float()
        return scores.new_full((len(scores), len(self._table)), -torch.inf).scatter_(1, candidates, logits)
