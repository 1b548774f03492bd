"""Gemma 4's two ways to see: a tower whose patches are pooled into cells, or one layer on each cell."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastlook._checkpoint.weights import Weights
from fastlook._models.family import Sliced
from fastlook._models.layers.rotary import RotaryConfig, plain_frequencies
from fastlook._models.layers.sandwich import SandwichConfig
from fastlook._models.vision.layers import (
    aligned,
    load_dense,
    load_linear,
    load_norm,
    pad_to,
    read_activation,
)
from fastlook._models.vision.native_tower import layout_of
from fastlook._models.vision.pixels import PatchEmbedding, PixelSettings, cut_tiles
from fastlook._models.vision.transformer import attend_tiles, replay_if_usual
from fastlook._ops.reference import Ops
from fastlook._ops.types import Activation, Attention, Linear, LinearSpec, Norm, PostNorm
from fastlook._quant.concat import stack_dense

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
Tower = Callable[[list[Tensor]], Sliced[Tensor]]  # uint8 [height, width, 3] each, to all of their cells


@dataclass(frozen=True)
class CellEmbedderConfig:
    patch: int  # pixels a side
    merge: int  # patches a side of a cell
    width: int
    out_width: int
    places: int  # along each axis of the position table
    eps: float

    @classmethod
    def read(cls, vision: Any, out_width: int) -> "CellEmbedderConfig":
        sizes = vision.mm_embed_dim, out_width, vision.mm_posemb_size
        return cls(vision.patch_size, vision.pooling_kernel_size, *sizes, vision.rms_norm_eps)

    @property
    def parameters(self) -> int:
        values = 3 * (self.patch * self.merge) ** 2
        return self.width * (values + 2 * self.places + self.out_width + 6) + 2 * values

    def working_bytes(self, cells: int, itemsize: int) -> int:
        return cells * (12 * (self.patch * self.merge) ** 2 + 4 * self.width + self.out_width) * itemsize

    def load(self, pixels: PixelSettings, model: Weights, ops: Ops) -> Tower:
        scope = model.find("embed_vision", "vision_embedder", holding="patch_dense.weight")
        cell, width = self.patch * self.merge, self.width
        spans = {"patch_ln1": 3 * cell**2, "patch_ln2": width, "pos_norm": width}
        first, second, third = (load_norm(scope, ops, name, span, 1e-5) for name, span in spans.items())
        dense = load_linear(scope, ops, ["patch_dense"], (width, 3 * cell**2))
        table = scope.tensor("pos_embedding", self.places, 2, width).transpose(0, 1)
        scale, shift = torch.tensor([pixels.scale, pixels.shift], device=model.device)
        project = self.load_projection(model, ops)

        def embed(images: list[Tensor]) -> Sliced[Tensor]:
            cells = torch.cat([cut_tiles(image, cell) for image in images])
            rows = torch.addcmul(shift, cells, scale).flatten(1).to(ops.dtype)
            hidden = second(ops.matmul(first(rows), dense))
            yield len(rows)
            return project(third(hidden + _look_up(table, _positions(ops, images, cell, 1))))

        return embed

    def load_projection(self, model: Weights, ops: Ops) -> Callable[[Tensor], Tensor]:
        name = "embedding_projection"
        scope = model.find("embed_vision", "embed_vision.multimodal_embedder", holding=f"{name}.weight")
        linear = load_linear(scope, ops, [name], (self.out_width, self.width), biased=False)
        norm = _unweighted_norm(model, self.width, self.eps)
        return lambda cells: ops.matmul(ops.rms_norm(cells, norm), linear)


@dataclass(frozen=True)
class PooledTowerConfig(CellEmbedderConfig):
    depth: int
    inner: int
    heads: int
    activation: Activation
    rotary_base: float
    clips: bool  # whether each linear layer's input and output are kept within stored bounds
    standardizes: bool

    @classmethod
    def read(cls, vision: Any, out_width: int) -> "PooledTowerConfig":
        return cls(
            *(vision.patch_size, vision.pooling_kernel_size, vision.hidden_size, out_width),
            *(vision.position_embedding_size, vision.rms_norm_eps),
            *(vision.num_hidden_layers, vision.intermediate_size, vision.num_attention_heads),
            *(read_activation(vision.hidden_activation), vision.rope_parameters["rope_theta"]),
            *(vision.use_clipped_linears, vision.standardize),
        )

    @property
    def parameters(self) -> int:
        block = self.width * (4 * self.width + 3 * aligned(self.inner) + 4)
        block += 3 * self.width // self.heads + 7 * len(_BOUNDS) * self.clips
        ends = 3 * self.patch**2 + 2 * self.places + self.out_width + 1 + 2 * self.standardizes
        return self.depth * block + self.width * ends

    def working_bytes(self, cells: int, itemsize: int) -> int:
        row = max(20 * self.width, 3 * self.width + 5 * aligned(self.inner))
        return cells * self.merge**2 * row * itemsize

    def load(self, pixels: PixelSettings, model: Weights, ops: Ops) -> Tower:
        scope, width, patch = model.under("vision_tower"), self.width, self.patch
        kernel = scope.tensor("patch_embedder.input_proj.weight", width, 3 * patch**2)
        scale, shift = tuple(2 * x for x in pixels.scale), tuple(2 * x - 1 for x in pixels.shift)
        patches = PatchEmbedding(
            ops,
            kernel.view(width, patch, patch, 3).permute(0, 3, 1, 2),
            replace(pixels, scale=scale, shift=shift),
        )
        table = scope.tensor("patch_embedder.position_embedding_table", 2, self.places, width)
        quarter = tuple(plain_frequencies(self.rotary_base, width // self.heads // 2).tolist())
        rotary = RotaryConfig(2 * quarter, (1,) * len(quarter) + (0,) * len(quarter)).on(model.device)
        blocks = [_Block.load(self, scope.under(f"encoder.layers.{n}"), ops) for n in range(self.depth)]
        statistics = [scope.tensor(f"std_{x}", width) for x in ("bias", "scale") if self.standardizes]
        project = self.load_projection(model, ops)

        def encode(images: list[Tensor]) -> Sliced[Tensor]:
            cell = patch * self.merge
            positions, sizes = (
                _positions(ops, images, cell, self.merge),
                [x.numel() // (3 * patch**2) for x in images],
            )
            rows = patches.rows(torch.cat([cut_tiles(image, cell) for image in images]))
            hidden = ops.linear(rows, patches.linear, LinearSpec(residual=_look_up(table, positions)))
            angles = ops.rotary_table(positions, *rotary)
            return (yield from replay_if_usual(ops, run_blocks, hidden, angles, sizes))

        def run_blocks(hidden: Tensor, angles: Tensor, sizes: list[int]) -> Sliced[Tensor]:
            for block in blocks:
                hidden = ops.run(_Block.__call__, block, hidden, angles, sizes if len(sizes) > 1 else None)
                yield len(hidden) / len(blocks)
            cells = hidden.view(-1, self.merge**2, width).mean(1, dtype=torch.float32) * width**0.5
            if statistics:
                cells = (cells - statistics[0]) * statistics[1]
            return project(cells.to(ops.dtype))

        return encode


@dataclass(frozen=True, eq=False)
class _Clipped:
    """Linear layers on one input. Where they have bounds, each has its own, so they cannot run as one."""

    linears: list[Linear]
    bounds: list[list[Tensor]]

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if not self.bounds:
            return ops.matmul(x, self.linears[0])
        parts = [
            ops.matmul(x.clamp(*bounds[:2]), linear).clamp_(*bounds[2:])
            for linear, bounds in zip(self.linears, self.bounds, strict=True)
        ]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


@dataclass(frozen=True, eq=False)
class _Block:
    ops: Ops
    activation: Activation
    attention: Attention
    norms: list[Norm]
    linears: list[_Clipped]

    @classmethod
    def load(cls, config: PooledTowerConfig, scope: Weights, ops: Ops) -> "_Block":
        width, heads, inner, eps = config.width, config.heads, config.inner, config.eps
        dim = width // heads
        # Each half of a stored head turns within itself. Here, features half a head apart are a pair.
        order = torch.arange(dim, device=scope.device).view(2, 2, -1).transpose(0, 1).flatten()

        def matrix(name: str, rows: int, columns: int) -> Tensor:
            dense = load_dense(scope, f"{name}.linear", rows, columns)
            if name.endswith(("q_proj", "k_proj")):
                return dense.view(heads, dim, width)[:, order].flatten(0, 1)
            return pad_to(dense, aligned(rows), aligned(columns))

        def clipped(part: str, names: str, *shape: int) -> _Clipped:
            paths = [f"{part}.{name}_proj" for name in names.split()]
            if not config.clips:
                return _Clipped([ops.prepare(stack_dense([matrix(path, *shape) for path in paths]))], [])
            bounds = [[scope.tensor(f"{path}.{name}") for name in _BOUNDS] for path in paths]
            return _Clipped([ops.prepare(matrix(path, *shape)) for path in paths], bounds)

        linears = [clipped("self_attn", names, width, width) for names in ("q k v", "o")]
        linears += [clipped("mlp", "gate up", inner, width), clipped("mlp", "down", width, inner)]
        q_weight, k_weight = (scope.tensor(f"self_attn.{x}_norm.weight", dim)[order] for x in "qk")
        attention = Attention(
            *(linears[0].linears[0], heads, heads, dim, dim**-0.5),
            q_norm=Norm(q_weight * dim**0.5, eps),  # this tower does not scale its scores
            k_norm=Norm(k_weight, eps),
            v_norm=_unweighted_norm(scope, dim, eps),
        )
        norms = [
            Norm(scope.tensor(f"{name}_layernorm.weight", width), eps) for name in SandwichConfig.norm_names
        ]
        return cls(ops, config.activation, attention, norms, linears)

    def __call__(self, hidden: Tensor, angles: Tensor, sizes: list[int] | None) -> Tensor:
        ops, norms, (qkv, output, gate_up, down) = self.ops, self.norms, self.linears
        heads = qkv(ops, ops.rms_norm(hidden, norms[0])).view(len(hidden), -1, self.attention.head_dim)
        heads = ops.rotate_and_cache(heads, self.attention, angles, None, None)
        attend = partial(attend_tiles, ops, 1)
        attended = torch.cat([attend(each) for each in heads.split(sizes)]) if sizes else attend(heads)
        hidden = ops.add_normed(hidden, PostNorm(norms[1]), output(ops, attended))
        del heads, attended
        inner = ops.gate(gate_up(ops, ops.rms_norm(hidden, norms[2])), self.activation)
        return ops.add_normed(hidden, PostNorm(norms[3]), down(ops, inner))


def _positions(ops: Ops, images: list[Tensor], cell: int, merge: int) -> Tensor:
    """Each patch's y and x, cell by cell."""
    layouts = (layout_of(image.shape[1] // cell, len(image) // cell, merge, 0) for image in images)
    return ops.upload(np.concatenate([layout.positions for layout in layouts], axis=1))


def _look_up(table: Tensor, positions: Tensor) -> Tensor:
    return table[0].index_select(0, positions[1]) + table[1].index_select(0, positions[0])


def _unweighted_norm(scope: Weights, width: int, eps: float) -> Norm:
    return Norm(torch.ones(width, device=scope.device, dtype=scope.dtype), eps)
