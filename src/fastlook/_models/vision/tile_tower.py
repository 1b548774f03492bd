"""CLIP and SigLIP: towers that see square tiles of one size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastlook._checkpoint.weights import Weights
from fastlook._errors import LoadError
from fastlook._models.family import Sliced, finish
from fastlook._models.vision.layers import aligned, load_norm, read_activation
from fastlook._models.vision.pixels import PatchEmbedding, PixelSettings
from fastlook._models.vision.transformer import (
    GROUP_ROWS,
    Block,
    BlockNames,
    TransformerConfig,
    attend_tiles,
    load_blocks,
)
from fastlook._ops.reference import Ops
from fastlook._ops.types import LinearSpec

_MOST_REPLAYED_ROWS, _MOST_REPLAYED_TILES = (
    4096,
    8,
)  # each number of tiles has a graph, so this bounds their memory
NAMES = BlockNames(
    blocks="encoder.layers",
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    up=("mlp.fc1",),
    down="mlp.fc2",
)


@dataclass(frozen=True)
class TileTowerConfig:
    transformer: TransformerConfig
    tile: int  # pixels a side
    patch: int
    clip: bool  # CLIP has a class token and a norm after the embedding; SigLIP has a patch bias
    taps: tuple[int, ...]  # the features are the states after this many blocks, side by side

    @property
    def across(self) -> int:
        return self.tile // self.patch

    @property
    def tile_rows(self) -> int:
        return self.across**2 + self.clip

    @property
    def feature_width(self) -> int:
        return len(self.taps) * self.transformer.width

    @property
    def group_tiles(self) -> int:
        return max(GROUP_ROWS // self.tile_rows, 1)

    @property
    def graph_tiles(self) -> int:
        return min(max(_MOST_REPLAYED_ROWS // self.tile_rows, 1), _MOST_REPLAYED_TILES)

    @property
    def parameters(self) -> int:
        embedding = aligned(3 * self.patch**2) + self.tile_rows + 2 * self.clip
        return self.transformer.parameters + embedding * self.transformer.width

    def working_bytes(self, tiles: int, itemsize: int) -> int:
        rows = min(tiles, self.group_tiles) * self.tile_rows
        blocks = self.transformer.working_bytes(rows, itemsize, rotates=False)
        return blocks + rows * 2 * self.feature_width * itemsize


def read_tile_tower(vision: Any, clip: bool, layers: int | Sequence[int] = -1) -> TileTowerConfig:
    """`layers` index transformers' `hidden_states`, whose first entry is the embedding."""
    states = vision.num_hidden_layers + 1
    wanted = [layers] if isinstance(layers, int) else layers
    if not wanted or not all(-states <= layer < states for layer in wanted):
        raise LoadError(f"vision_feature_layer={layers} is outside this tower's {states - 1} layers.")
    taps = tuple(layer % states for layer in wanted)
    transformer = TransformerConfig(
        names=NAMES,
        depth=max(taps),
        width=vision.hidden_size,
        inner=vision.intermediate_size,
        heads=vision.num_attention_heads,
        activation=read_activation(vision.hidden_act),
        eps=vision.layer_norm_eps,
    )
    return TileTowerConfig(transformer, vision.image_size, vision.patch_size, clip, taps)


class TileTower:
    def __init__(self, config: TileTowerConfig, pixels: PixelSettings, tower: Weights, ops: Ops) -> None:
        self._config, self._ops = config, ops
        width, embeddings = config.transformer.width, tower.under("embeddings")
        kernel = embeddings.tensor("patch_embedding.weight", width, 3, config.patch, config.patch)
        self._patches = PatchEmbedding(ops, kernel, pixels)
        # All that is added to the patches' product is one table, in which the class token has a row.
        self._table = embeddings.tensor("position_embedding.weight", config.tile_rows, width).clone()
        self._first_norm = None
        if config.clip:
            self._table[0] += embeddings.tensor("class_embedding", width)
            self._first_norm = load_norm(tower, ops, "pre_layrnorm", width, config.transformer.eps)
        else:
            self._table += embeddings.tensor("patch_embedding.bias", width)
        self._blocks = load_blocks(config.transformer, tower, ops)

    def __call__(self, images: list[Tensor], project: Callable[[Tensor], Tensor]) -> Sliced[list[Tensor]]:
        """Each image's uint8 [tiles, side, side, 3] to the rows that `project` makes of their states."""
        config, ops, parts = self._config, self._ops, []
        tiles = images[0] if len(images) == 1 else torch.cat(images)
        replays = ops.graphs is not None  # a small tower runs faster than it can be launched
        for group in tiles.tensor_split(
            -(-len(tiles) // (config.graph_tiles if replays else config.group_tiles))
        ):
            if replays:
                parts.append(ops.run(project, ops.replay(id(self), lambda x: finish(self._encode(x)), group)))
                yield len(group) * config.tile_rows
            else:
                parts.append(ops.run(project, (yield from self._encode(group))))
        rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        return list(rows.split([len(rows) // len(tiles) * len(image) for image in images]))

    def _encode(self, tiles: Tensor) -> Sliced[Tensor]:
        """[tiles, tile_rows, features]"""
        config, ops = self._config, self._ops
        hidden = ops.run(self._embed, self._patches.rows(tiles, blank=int(config.clip)))
        states = {}
        for depth, block in enumerate(self._blocks):
            if depth in config.taps:
                states[depth] = hidden.clone()
            hidden = ops.run(self._run_block, hidden, block)
            yield len(hidden) / len(self._blocks)
        if states:
            hidden = torch.cat([states.get(tap, hidden) for tap in config.taps], dim=1)
        return hidden.unflatten(0, (len(tiles), -1))

    def _embed(self, patches: Tensor) -> Tensor:
        table = self._table.repeat(patches.shape[0] // self._config.tile_rows, 1)
        hidden = self._ops.linear(patches, self._patches.linear, LinearSpec(residual=table))
        return self._first_norm(hidden) if self._first_norm else hidden

    def _run_block(self, hidden: Tensor, block: Block) -> Tensor:
        return block(hidden, partial(attend_tiles, self._ops, hidden.shape[0] // self._config.tile_rows))
