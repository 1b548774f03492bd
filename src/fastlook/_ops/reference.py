"""Every operation in plain PyTorch: the path for any device, and the oracle for the kernels."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fastlook._ops import fp8_cache, reference_attention, reference_delta, reference_sampling, types
from fastlook._ops.experts import Mixture, one_by_one
from fastlook._ops.graphs import GraphPool
from fastlook._ops.types import (
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    Filter,
    GatedDelta,
    Linear,
    LinearSpec,
    LowRank,
    Norm,
    PostNorm,
    Run,
)
from fastlook._parallel.group import Group
from fastlook._quant.weight import Weight

_WHOLE_IMAGE_BYTES, _STRIP_ROWS = 2**24, 64


class Ops:
    """Operations are cut where the fast kernels fuse. A subclass overrides those that it does faster."""

    reads_host_memory = False  # whether `embed` can take its table from pinned memory
    replays = False  # whether `replay` can use graphs
    rounds_int4_head = False  # whether an int4 model's output head is held in int8
    rounds_drafters = False  # whether a 16-bit model's draft head is held in int8
    copies_caches = False  # whether it may read all of one, which must then have memory behind it
    batches_pictures = True  # whether a tower may take several at once
    short_run = 1  # the longest run whose rows attend through the page table
    reads_whole_page_table = True  # so batches should bring no more of the table than they need

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.graphs: GraphPool[Tensor] | None = None  # for `replay`, where memory allows
        self.group: Group | None = None  # the ranks that share each block
        self.adapters: Tensor | None = None  # see `adapting`

    def adapting(self, adapters: Tensor | None) -> Self:
        """These operations for rows that have those adapters, numbered as in a `Batch`."""
        if adapters is self.adapters:
            return self
        adapted = copy(self)
        adapted.adapters = adapters
        return adapted

    def upload(self, values: np.ndarray) -> Tensor:
        """Copies an array to the device without waiting for the work queued there."""
        host = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=self._on_cuda)
        host.numpy()[...] = values
        return host.to(self.device, non_blocking=True)

    def write(self, words: np.ndarray, out: Tensor | None = None) -> Tensor:
        """`upload` for the int32 values of every step. A kernel must not read them before its wait."""
        return self.upload(words) if out is None else out.copy_(self.upload(words))

    def download(self, words: Tensor) -> Tensor:
        """Starts to copy int32 values to the host. The result must be kept until the stream has got there."""
        return words.to("cpu", non_blocking=self._on_cuda)

    @property
    def _on_cuda(self) -> bool:
        return self.device.type == "cuda"

    def compile_kernels(self, warm_up: Callable[..., None]) -> None:
        """Readies every kernel, by a `warm_up` on the row counts and pictures that matter."""

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Marks what `compile=True` makes one graph of. Only the first dimension of its tensors may vary."""
        return function(*arguments)

    def run_block(
        self, block: Any, cache: Tensor, batch: Batch, wanted: Tensor | None, *rows: Tensor
    ) -> Tensor:
        """`run` for a block of the decoder. Each of `rows` has the batch's rows."""
        return block(self, cache, batch, wanted, *rows)

    def replay(self, name: Hashable, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Marks work that depends only on `name` and `x`, and takes as long to launch as to run.

        The result is valid until the next replay, or the next step.
        """
        return function(x)

    # Building blocks

    def prepare(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return Linear(weight, bias)

    def matmul(self, x: Tensor, linear: Linear) -> Tensor:
        weight = linear.weight
        dense = weight if isinstance(weight, Tensor) else weight.dequantize().to(x.dtype)
        return F.linear(x, dense, linear.bias)

    def keep_unpacked(self, linears: Sequence[Linear], room: int) -> int:
        """Allows `room` bytes of 16-bit copies of these, in place of any others. Returns those taken."""
        return 0

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], norm.weight, bias, norm.eps)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """May overwrite `x`."""
        if activation == "silu":
            return F.silu(x)
        if activation == "quick_gelu":
            return x * torch.sigmoid(1.702 * x)
        return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")

    def matmul_and_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        return self.activate(self.matmul(x, linear), activation)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        """[rows, 2 * width] to activation(first half) * second half. May overwrite `x`."""
        gate, up = x.chunk(2, dim=-1)
        return Ops.activate(self, gate, activation) * up

    def rotary_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor, gain: float) -> Tensor:
        """Positions [axes, rows] to cos and sin, float32 [rows, pairs, 2]. Pair i follows axis axes[i]."""
        angles = positions[axes].T.float() * frequencies
        return torch.stack((angles.cos(), angles.sin()), dim=-1) * gain

    def norm_and_rotate(self, x: Tensor, norm: Norm, table: Tensor) -> None:
        """`rotate`, after a norm of each head."""
        self.rotate(x.copy_(Ops.rms_norm(self, x, norm)), table)

    def rotate(self, x: Tensor, table: Tensor) -> None:
        """Turns each pair (i, i + pairs) of x [rows, heads, head_dim], in place."""
        cos, sin = table[:, None].unbind(-1)
        turned = x[..., : 2 * table.shape[1]]
        first, second = turned.float().chunk(2, dim=-1)
        turned.copy_(torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1))

    def linear(self, x: Tensor, linear: Linear, spec: LinearSpec) -> Tensor:
        x = self.rms_norm(x, spec.norm) if spec.norm else x
        y = self.matmul(x, linear)
        if linear.low_rank and self.adapters is not None:
            _add_low_rank(y, x, linear.low_rank, self.adapters)
        return self.epilogue(y, spec)

    def epilogue(self, y: Tensor, spec: LinearSpec) -> Tensor:
        """The step after a matmul, where that could not do it itself."""
        if spec.gate:
            return (
                self.gate(y, spec.gate) if spec.factor is None else self.activate(y, spec.gate) * spec.factor
            )
        if spec.rotation:
            return self.rotate_and_cache(y.view(len(y), -1, spec.rotation.attention.head_dim), *spec.rotation)
        if spec.residual is not None:
            return spec.residual.add_(y)
        return y.float() if spec.logits else y

    def add_normed(self, residual: Tensor, post: PostNorm, *results: Tensor) -> Tensor:
        """May overwrite `residual`."""
        result = torch.add(*map(self.rms_norm, results, post.branches)) if post.branches else results[0]
        residual = residual.add_(self.rms_norm(result, post.norm))
        return residual if post.scale is None else residual.mul_(post.scale)

    def cap_logits(self, logits: Tensor, cap: float) -> Tensor:
        """May overwrite them."""
        return logits.div_(cap).tanh_().mul_(cap)

    # The decoder

    def accept(self, sampled: Tensor, drafts: Tensor) -> Tensor:
        """For each row, how many rows from it on drew their draft. A sequence's last row has `NO_DRAFT`."""
        rows = torch.arange(len(sampled), dtype=torch.int32, device=sampled.device)
        misses = torch.where(sampled == drafts, len(sampled), rows)
        return misses.flip(0).cummin(0).values.flip(0) - rows

    def rebase(self, batch: Batch, moves: Tensor, accepted: Tensor) -> None:
        """Moves rows back by as many drafts of the step before as were rejected, in place.

        Each of `moves` is a row of the batch, where its sequence starts in `accepted`, and its drafts' count.
        """
        (rows, first, drafted), tokens = moves.T, batch.fields[types.TOKENS]
        tokens[rows] -= ((tokens < 0) & (batch.lengths == batch.cached + 1))[rows] * accepted[first]
        batch.fields[types.POSITIONS.start : types.TABLES, rows] -= drafted - accepted[first]
        place = batch.lengths[rows] - 1
        pages = batch.page_tables[:, batch.tables[rows], place // PAGE_SIZE]
        batch.fields[types.SLOTS : types.SLOTS + len(pages), rows] = pages * PAGE_SIZE + place % PAGE_SIZE

    def embed(
        self, tokens: Tensor, sampled: Tensor, table: Tensor, out: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """A token of -1 - i stands for sampled[i], which the host has not seen yet. It is replaced."""
        tokens.copy_(torch.where(tokens < 0, sampled[(-1 - tokens).clamp(min=0)], tokens).clamp(min=0))
        rows = torch.index_select(table, 0, tokens, out=out)
        return rows if scale == 1 else rows.mul_(scale)

    def merge_features(self, hidden: Tensor, rows: Tensor, features: Tensor) -> None:
        hidden.index_copy_(0, rows, features)

    def rotate_and_cache(
        self, y: Tensor, attention: Attention, table: Tensor, cache: Tensor | None, slots: Tensor | None
    ) -> Tensor:
        """From a projection's heads to queries, keys and values, in place if the layouts agree."""
        qkv, heads = self._as_qkv(y, attention), attention.heads
        keys = slice(heads, heads + attention.kv_heads)
        for part, norm in (slice(heads), attention.q_norm), (keys, attention.k_norm):
            if norm:
                qkv[:, part] = self.rms_norm(qkv[:, part], norm)
        self.rotate(qkv[:, : keys.stop], table)
        if cache is not None and slots is not None and attention.layout != "q":
            rows = qkv[:, heads:].unflatten(1, (2, -1))
            if fp8_cache.is_fp8(cache):
                fp8_cache.write(cache, slots, rows)
            else:
                cache[slots // PAGE_SIZE, :, :, slots % PAGE_SIZE] = rows
        return qkv

    def _as_qkv(self, y: Tensor, attention: Attention) -> Tensor:
        """With the values finished."""
        heads, kv_heads = attention.heads, attention.kv_heads
        if attention.layout == "qgkv":
            y = torch.cat((y[:, : 2 * heads : 2], y[:, 2 * heads :]), dim=1)
        elif attention.layout == "qk":
            y = torch.cat((y, y[:, heads:]), dim=1)
        if attention.v_norm:
            y[:, -kv_heads:] = self.rms_norm(y[:, -kv_heads:], attention.v_norm)
        return y

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        """Causal attention over the cache, [rows, heads * head_dim]."""
        out = qkv.new_empty(len(qkv), attention.heads, attention.head_dim)
        if short := batch.short_rows:
            self.attend_paged(qkv[:short, : attention.heads], attention, cache, batch, out)
        for run in batch.long_runs:
            rows, pages = slice(run.first_row, run.first_row + run.rows), batch.pages[attention.group]
            ahead = batch.ahead[rows] if run.two_way and attention.two_way else None
            result = self.attend_run(qkv[rows], attention, cache, pages[run.table], run, ahead, out[rows])
            if run.rows == len(out):
                return result.flatten(1)
            out[rows] = result  # free if it is there already
        return out.flatten(1)

    def attend_paged(
        self, queries: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """Fills the first rows of `out`."""
        out[: len(queries)] = reference_attention.paged(queries, attention, cache, batch)

    def attend_run(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        pages: Tensor,
        run: Run,
        ahead: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        """The result may be written in `out`."""
        if run.cached or attention.layout == "q" or fp8_cache.is_fp8(cache):
            first = max(run.cached + 1 - attention.window, 0) if attention.window else 0
            keys, values = reference_attention.gather(cache, pages, first, run.cached + run.rows, qkv.dtype)
        else:
            keys, values = qkv[:, attention.heads :].chunk(2, dim=1)
        if ahead is not None:
            return reference_attention.causal(qkv[:, : attention.heads], keys, values, attention, ahead)
        return self.attend_causal(qkv[:, : attention.heads], keys, values, attention)

    def attend_causal(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        """[tokens, heads, head_dim] each; the queries belong to the last keys."""
        return reference_attention.causal(queries, keys, values, attention)

    def gate_heads(self, attended: Tensor, gates: Tensor) -> Tensor:
        """Multiplies by the sigmoid of gates [rows, heads, head_dim]. May overwrite `attended`."""
        return attended * gates.float().sigmoid().flatten(1).to(attended.dtype)

    def gated_delta(self, x: Tensor, gates: Tensor, delta: GatedDelta, cache: Tensor, batch: Batch) -> Tensor:
        """A row of `x` starts with queries, keys, values and the output's gate. `gates` has b and a."""
        return reference_delta.gated_delta(x, gates, delta, cache, batch, self.scan_delta)

    def scan_delta(self, delta: GatedDelta, piece: reference_delta.Piece) -> None:
        reference_delta.scan(delta, piece)

    def mlp(
        self, x: Tensor, gate_up: Linear, down: Linear, spec: LinearSpec, residual: Tensor | None
    ) -> Tensor:
        """`spec` holds the norm and the gate of `gate_up`."""
        return self.linear(self.linear(x, gate_up, spec), down, LinearSpec(residual=residual))

    def experts(self, x: Tensor, mixture: Mixture, norm: Norm, residual: Tensor | None) -> Tensor:
        """Adds to `residual`, which may be `x`, what each row's experts make of it."""
        return one_by_one(self, x, mixture, norm, torch.zeros_like(x) if residual is None else residual)

    def mask_logits(self, logits: Tensor, allowed: Tensor) -> None:
        """Sets to -inf, in place, the logits whose bit in `allowed` (int32 [rows, words]) is 0."""
        bits = (allowed[:, :, None] >> torch.arange(32, dtype=torch.int32, device=allowed.device)) & 1
        logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One int32 token per row, or -1 where the logits are not finite. See `reference_sampling`."""
        return reference_sampling.sample(logits, settings)

    # Images

    def place_pixels(self, pixels: np.ndarray) -> Tensor:
        """Puts an image where `resize` wants it."""
        return torch.from_numpy(pixels if pixels.flags.writeable else pixels.copy())

    def resize(self, pixels: Tensor, width: int, height: int, kind: Filter) -> Tensor:
        """Pillow's resize of uint8 [height, width, 3], bit for bit. The result is on the device."""
        array, resampling = pixels.cpu().numpy(), Image.Resampling[kind.upper()]
        if array.nbytes > _WHOLE_IMAGE_BYTES and width < array.shape[1] and len(array) <= 100 * width:
            # Pillow narrows such an image first. Doing that in strips spares its copy of the whole.
            image = Image.new("RGB", (width, len(array)))
            for top in range(0, len(array), _STRIP_ROWS):
                strip = Image.fromarray(array[top : top + _STRIP_ROWS])
                image.paste(strip.resize((width, strip.height), resampling), (0, top))
        else:
            image = Image.fromarray(array)
        return self.upload(np.asarray(image.resize((width, height), resampling)))

    def attend_patches(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Two-way attention within each tile; [tiles, patches, heads, head_dim] each."""
        q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)

    def place_windows(self, sizes: list[int], longest: int) -> Any:
        """Puts an image's window sizes in the form that `attend_windows` wants."""
        return sizes

    def attend_windows(self, queries: Tensor, keys: Tensor, values: Tensor, sizes: list[int]) -> Tensor:
        """Two-way attention within consecutive windows of `sizes` rows; [rows, heads, head_dim] each."""
        windows = zip(queries.split(sizes), keys.split(sizes), values.split(sizes), strict=True)
        return torch.cat([self.attend_patches(q[None], k[None], v[None])[0] for q, k, v in windows])


def _add_low_rank(y: Tensor, x: Tensor, low_rank: LowRank, adapters: Tensor) -> None:
    """A graph cannot ask which adapters its rows have, so a GPU goes through them all."""
    downs, ups, parts = low_rank
    for adapter in range(1, len(downs) + 1) if x.is_cuda else set(adapters.tolist()) - {0}:
        shrunk = torch.where(adapters[:, None] == adapter, F.linear(x, downs[adapter - 1]), 0)
        pieces = y.split(list(parts), 1), shrunk.chunk(len(parts), 1), ups[adapter - 1].split(list(parts))
        for out, own, up in zip(*pieces, strict=True):
            out.add_(F.linear(own, up))
