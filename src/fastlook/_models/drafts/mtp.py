"""The multi-token head inside a checkpoint: one more block, on the final state and the next token."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._models.decoder import Decoder
from fastlook._models.drafts.head import ChainedHead
from fastlook._models.family import Family
from fastlook._models.layers.loader import Loader, Projection
from fastlook._ops.types import Batch, LinearSpec


class _Names(NamedTuple):
    blocks: str  # the scope that holds `layers`
    layer: int
    scope: str  # of the rest
    projection: str
    norms: tuple[str, str, str]  # of the embedding, the state and the result


class MultiTokenHead(ChainedHead):
    def __init__(self, checkpoint: Checkpoint, family: Family, names: _Names) -> None:
        model = family.decoder
        block = next(block for block in reversed(model.blocks) if block.mixer.rotary)
        super().__init__(checkpoint.name, checkpoint.weights, replace(model, blocks=(block,)), family)
        self.taps, self._names = (len(model.blocks),), names

    @classmethod
    def find(cls, checkpoint: Checkpoint, family: Family) -> "MultiTokenHead | None":
        text, layers = checkpoint.config.get_text_config(), len(family.decoder.blocks)
        if text.model_type.startswith("qwen3_5"):
            names = _Names("mtp", 0, "mtp", "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"))
        elif text.model_type.startswith("glm_ocr"):
            body, norms = "model.language_model", ("enorm", "hnorm", "shared_head.norm")
            names = _Names(body, layers, f"{body}.layers.{layers}", "eh_proj", norms)
        else:
            return None
        is_stored = checkpoint.weights.has(f"{names.scope}.{names.norms[0]}.weight")
        return cls(checkpoint, family, names) if is_stored else None

    def load(self, loader: Loader, model: Loader) -> None:
        self._output = self._load_output(model)
        self.load_own(loader)

    def load_own(self, loader: Loader) -> None:
        config, names = self.config, self._names
        scope, width = replace(loader.under(names.scope), norm_offset=config.norm_offset), config.hidden_size
        self._ops, self._norms = (
            loader.ops,
            [scope.norm(name, width, config.norm_eps) for name in names.norms],
        )
        self._projection = scope.linear(Projection({names.projection: width}, 2 * width))
        self._blocks = self._load_blocks(loader.under(names.blocks), names.layer)

    def absorb(
        self,
        model: Decoder,
        states: Tensor,
        following: Tensor,
        batch: Batch,
        cache: Sequence[Tensor],
        wanted: Tensor | None,
    ) -> Tensor:
        assert model.head
        return self.step(self._ops.rms_norm(states, model.head.norm), following, batch, cache, wanted)

    def step(
        self, state: Tensor, following: Tensor, batch: Batch, cache: Sequence[Tensor], wanted: Tensor | None
    ) -> Tensor:
        ops, norms = self._ops, self._norms
        joined = torch.cat((ops.rms_norm(following, norms[0]), ops.rms_norm(state, norms[1])), dim=1)
        hidden = ops.linear(joined, self._projection, LinearSpec())
        return ops.rms_norm(self._blocks.forward(hidden, batch, cache[-1:], wanted=wanted), norms[2])

    def logits(self, state: Tensor) -> Tensor:
        return self._ops.linear(state, self._output, LinearSpec(logits=True))
