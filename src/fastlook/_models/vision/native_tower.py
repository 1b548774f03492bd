"""Qwen's tower, which sees an image whole, at any size. A cell is the square of patches behind a token."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastlook._checkpoint.weights import Weights
from fastlook._models.family import Sliced
from fastlook._models.layers.rotary import plain_frequencies
from fastlook._models.vision.layers import Projector, aligned, load_linear, load_norm
from fastlook._models.vision.pixels import PatchEmbedding, PixelSettings, cut_tiles
from fastlook._models.vision.transformer import (
    GROUP_ROWS,
    Block,
    TransformerConfig,
    attend_tiles,
    load_blocks,
    replay_if_usual,
)
from fastlook._ops.reference import Ops
from fastlook._ops.types import LinearSpec

# These towers' residual streams can pass float16's 65,504. Only norms read them, so they are kept scaled.
FLOAT16_GAIN = 1 / 16

Merge = Callable[[Tensor], Tensor]  # from the rows of patches to those of cells


def rotary_base(vision: Any) -> float:
    return (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10_000.0)


@dataclass(frozen=True)
class NativeTowerConfig:
    transformer: TransformerConfig
    patch: int  # pixels a side
    merge: int  # patches a side of a cell
    frames: int  # that the patch embedding reads at once: a clip's, or copies of a still image
    out_width: int
    rotary_base: float
    merger_names: tuple[str, str, str] = ("ln_q", "mlp.0", "mlp.2")  # the norm and the two linear layers
    window: int = 0  # cells a side of an attention window
    windowed_blocks: frozenset[int] = frozenset()
    table_side: int = 0  # of the learned position table, which comes with a patch bias
    taps: tuple[int, ...] = ()  # blocks whose output makes further features, each with its own merger

    @property
    def cell(self) -> int:
        return self.patch * self.merge

    @property
    def cell_width(self) -> int:
        return self.transformer.width * self.merge**2

    @property
    def parameters(self) -> int:
        kernels = 1 + self.frames * (self.frames > 1)
        embedding = self.transformer.width * (kernels * aligned(3 * self.patch**2) + self.table_side**2)
        return self.transformer.parameters + embedding + self.merger_parameters

    @property
    def merger_parameters(self) -> int:
        width, cell_width, taps = self.transformer.width, self.cell_width, len(self.taps)
        mergers = (1 + taps) * (cell_width + 1) * (cell_width + self.out_width)
        norms = (1 if self.transformer.rms else 2) * (width + taps * cell_width)
        return mergers + norms

    def working_bytes(self, cells: int, itemsize: int) -> int:
        rows = cells * self.merge**2
        pixels_and_angles = rows * ((1 + self.frames) * 3 * self.patch**2 + 4 * self.transformer.head_dim)
        features = cells * (2 + len(self.taps)) * self.out_width * itemsize
        return self.transformer.working_bytes(rows, itemsize) + pixels_and_angles + features


class Layout(NamedTuple):
    """The tower's rows: window by window, cell by cell within a window, patch by patch within a cell."""

    cells: NDArray[np.int32]  # [2, cells]: each one's place in reading order, and the inverse of that
    positions: NDArray[np.int32]  # [2, rows]: y and x in patches
    windows: list[int]  # rows in each


@lru_cache(maxsize=64)
def layout_of(columns: int, rows: int, merge: int, window: int) -> Layout:
    y, x = np.divmod(np.arange(rows * columns), columns)
    windows = y // window * columns + x // window if window else np.zeros_like(y)
    order = np.argsort(windows, kind="stable")
    within = np.indices((merge, merge)).reshape(2, 1, -1)
    positions = np.stack((y[order], x[order]))[..., None] * merge + within
    return Layout(
        cells=np.stack((order, np.argsort(order))).astype(np.int32),
        positions=positions.reshape(2, -1).astype(np.int32),
        windows=(np.unique(windows, return_counts=True)[1] * merge**2).tolist(),
    )


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Merger:
    """Turns each cell into a token. Its norm spans a patch, or a whole cell."""

    def __init__(self, config: NativeTowerConfig, scope: Weights, ops: Ops, span: int, gain: float) -> None:
        norm, first, second = config.merger_names
        self._span, self._width = span, config.cell_width
        self._norm = load_norm(
            scope, ops, norm, span, config.transformer.eps * gain**2, config.transformer.rms
        )
        self._projector = Projector(
            ops,
            load_linear(scope, ops, [first], (self._width, self._width)),
            "gelu",
            load_linear(scope, ops, [second], (config.out_width, self._width)),
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._projector(self._norm(hidden.view(-1, self._span)).view(-1, self._width))


class NativeTower:
    """Other families' subclasses read its two ends in their own way."""

    aligns_corners = True  # when the table is stretched

    def __init__(self, config: NativeTowerConfig, pixels: PixelSettings, tower: Weights, ops: Ops) -> None:
        self._config, self._ops = config, ops
        width, side = config.transformer.width, config.table_side
        self.gain = gain = FLOAT16_GAIN if tower.dtype == torch.float16 else 1.0
        kernel = self._read_kernel(tower)
        # A still image is the same in every frame, so their kernels are summed for it.
        self._patches = PatchEmbedding(ops, kernel.sum(dim=2) * gain, pixels)
        by_frame = kernel.unbind(2) if config.frames > 1 else ()
        self._frames = [PatchEmbedding(ops, each * gain, pixels) for each in by_frame]
        self._table = None
        if side:
            self._table = (self._read_table(tower) * gain).view(1, side, side, width).permute(0, 3, 1, 2)
        self._frequencies, pairs = self._pair_frequencies().to(tower.device), config.transformer.head_dim // 4
        self._axes = torch.arange(2, dtype=torch.int32).repeat_interleave(pairs).to(tower.device)
        self._blocks = load_blocks(config.transformer, tower, ops, gain)
        self._merger = self._load_merger(tower, gain)
        self._tap_mergers = {
            block: Merger(config, tower.under(f"deepstack_merger_list.{index}"), ops, config.cell_width, gain)
            for index, block in enumerate(config.taps)
        }

    def _read_kernel(self, tower: Weights) -> Tensor:
        config, patch = self._config, self._config.patch
        return tower.tensor(
            "patch_embed.proj.weight", config.transformer.width, 3, config.frames, patch, patch
        )

    def _read_table(self, tower: Weights) -> Tensor:
        width = self._config.transformer.width
        table = tower.tensor("pos_embed.weight", self._config.table_side**2, width)
        return table + tower.tensor("patch_embed.proj.bias", width)

    def _pair_frequencies(self) -> Tensor:
        """The first half turn with a patch's row, and the second with its column."""
        return plain_frequencies(self._config.rotary_base, self._config.transformer.head_dim // 2).repeat(2)

    def _load_merger(self, tower: Weights, gain: float) -> Merge:
        return Merger(self._config, tower.under("merger"), self._ops, self._config.transformer.width, gain)

    def __call__(self, images: list[Tensor]) -> Sliced[list[Tensor]]:
        """Each uint8 [frames?, height, width, 3] in whole cells to [1 + taps, cells, out_width], by rows."""
        config, ops, cell = self._config, self._ops, self._config.cell
        layouts = [
            layout_of(x.shape[-2] // cell, x.shape[-3] // cell, config.merge, config.window) for x in images
        ]
        positions = ops.upload(np.concatenate([layout.positions for layout in layouts], axis=1))
        table = ops.rotary_table(positions, self._frequencies, self._axes, 1.0)
        orders = [ops.upload(layout.cells) if config.window else (None, None) for layout in layouts]
        hidden = _joined([self._embed(image, order[0]) for image, order in zip(images, orders, strict=True)])
        sizes = [layout.positions.shape[1] for layout in layouts]
        if config.window:
            in_windows = [rows for layout in layouts for rows in layout.windows]
            windows = ops.place_windows(in_windows, (config.window * config.merge) ** 2)
            features = yield from self._encode(hidden, table, sizes, windows)
        else:
            features = yield from replay_if_usual(ops, self._encode, hidden, table, sizes)
        parts = zip(features.split([size // config.merge**2 for size in sizes], dim=1), orders, strict=True)
        return [part if order[1] is None else part.index_select(1, order[1]) for part, order in parts]

    def _encode(self, hidden: Tensor, table: Tensor, sizes: list[int], windows: Any = None) -> Sliced[Tensor]:
        ops, tapped = self._ops, []
        for index, block in enumerate(self._blocks):
            within = windows if index in self._config.windowed_blocks else None
            hidden = ops.run(self._run_block, hidden, table, within, sizes if len(sizes) > 1 else None, block)
            if index in self._tap_mergers:
                tapped.append(ops.run(self._tap_mergers[index], hidden))
            yield len(hidden) / len(self._blocks)
        merged = ops.run(self._merger, hidden)
        return torch.stack([merged, *tapped]) if tapped else merged[None]

    def _run_block(
        self, hidden: Tensor, table: Tensor, windows: Any, sizes: list[int] | None, block: Block
    ) -> Tensor:
        ops = self._ops

        def attend(qkv: Tensor) -> Tensor:
            if is_dynamo_compiling():  # one graph must serve every length
                block.rotate(qkv, table)
            else:
                for start in range(0, len(qkv), GROUP_ROWS):
                    group = slice(start, start + GROUP_ROWS)
                    block.rotate(qkv[group], table[group])
            if windows is None and sizes and len(set(sizes)) == 1:
                return attend_tiles(ops, len(sizes), qkv)
            if windows is None:
                return _joined(
                    [attend_tiles(ops, 1, part) for part in (qkv.split(sizes) if sizes else [qkv])]
                )
            queries, keys, values = qkv.chunk(3, dim=1)
            return ops.attend_windows(queries, keys, values, windows).flatten(1)

        return block(hidden, attend)

    def _embed(self, pixels: Tensor, order: Tensor | None) -> Tensor:
        config, ops = self._config, self._ops

        def in_order(cells: Tensor) -> Tensor:
            return cells if order is None else cells.index_select(0, order)

        hidden = None
        if self._table is not None:
            size = [length // config.patch for length in pixels.shape[-3:-1]]
            stretched = F.interpolate(
                self._table.float(), size, mode="bilinear", align_corners=self.aligns_corners
            )
            table = in_order(cut_tiles(stretched[0].permute(1, 2, 0).to(ops.dtype), config.merge))
            hidden = table.flatten(0, 2).contiguous()
        frames = pixels if pixels.ndim == 4 else pixels[None]
        for frame, embedding in zip(
            frames, self._frames if len(frames) > 1 else [self._patches], strict=True
        ):
            patches = embedding.rows(in_order(cut_tiles(frame, config.cell)))
            if hidden is None:
                hidden = ops.matmul(patches, embedding.linear)
            else:
                hidden = ops.linear(patches, embedding.linear, LinearSpec(residual=hidden))
        assert hidden is not None
        return hidden
