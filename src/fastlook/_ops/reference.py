"""Every operation in plain PyTorch: the path for any device, and the oracle for the kernels."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fastlook._ops import reference_attention, reference_sampling
from fastlook._ops.capture import GraphPool
from fastlook._ops.types import NO_GUESS, PAGE_SIZE, Activation, Attention, Filter, Linear, Norm, Run, Step
from fastlook._quant.weight import Weight


class Ops:
    """Operations are cut where the fast kernels fuse. A subclass overrides those that it does faster."""

    reads_host_memory = False  # whether `embed` can take its table from pinned memory
    replays = False  # whether `replay` can use graphs
    rounds_int4_head = False  # whether an int4 model's output head is held in int8
    short_run = 1  # the longest run whose rows attend through the page table
    reads_whole_page_table = True  # so steps should bring no more of the table than they need

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.graphs: GraphPool[Tensor] | None = None  # for `replay`, where memory allows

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

    def compile_kernels(self, rehearse: Callable[[tuple[int, ...]], None]) -> None:
        """Readies every kernel, by a `rehearse` of steps of each size that matters. PyTorch needs none."""

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Marks what `compile=True` makes one graph of. Only the first dimension of its tensors may vary."""
        return function(*arguments)

    def replay(self, name: Hashable, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Marks work that depends only on `name` and `x`, and takes as long to launch as to run.

        The result is valid until the next replay, or the next step.
        """
        return function(x)

    # Building blocks

    def prepare(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return Linear(weight, bias)

    def project(self, x: Tensor, linear: Linear) -> Tensor:
        weight = linear.weight
        dense = weight if isinstance(weight, Tensor) else weight.dequantize().to(x.dtype)
        return F.linear(x, dense, linear.bias)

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

    def gate(self, x: Tensor) -> Tensor:
        """[rows, 2 * width] to silu(first half) * second half. May overwrite `x`."""
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotary_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor, gain: float) -> Tensor:
        """Positions [axes, rows] to cos and sin, float32 [rows, pairs, 2]. Pair i follows axis axes[i]."""
        angles = positions[axes].T.float() * frequencies
        return torch.stack((angles.cos(), angles.sin()), dim=-1) * gain

    def rotate(self, x: Tensor, table: Tensor) -> None:
        """Turns each pair (i, i + head_dim / 2) of x [rows, heads, head_dim], in place."""
        cos, sin = table[:, None].unbind(-1)
        first, second = x.float().chunk(2, dim=-1)
        x.copy_(torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1))

    # The decoder

    def rebase(self, tokens: Tensor, step: Step, assumptions: Tensor, sampled: Tensor) -> None:
        """Moves rows back by as many guesses of the step before as were not kept, in place.

        Each of `assumptions` is a row of the step, where its sequence starts in `sampled`, and the guesses.
        """
        rows, first, guesses = assumptions[:, 0], assumptions[:, 1], assumptions[:, 2:]
        drawn = first[:, None] + torch.arange(guesses.shape[1], device=self.device)
        kept = (sampled[drawn.clamp(max=len(sampled) - 1)] == guesses).cumprod(1).sum(1).int()
        lost = (guesses != NO_GUESS).sum(1).int() - kept
        tokens[rows] -= (tokens[rows] < 0) * kept
        for field in (step.positions, step.lengths, step.cached):
            field[..., rows] -= lost
        place = step.lengths[rows] - 1
        step.slots[rows] = (
            step.page_table[step.tables[rows], place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE
        )

    def embed(self, tokens: Tensor, sampled: Tensor, table: Tensor, out: Tensor | None = None) -> Tensor:
        """A token of -1 - i stands for sampled[i], which the host has not seen yet."""
        resolved = torch.where(tokens < 0, sampled[(-1 - tokens).clamp(min=0)], tokens)
        return torch.index_select(table, 0, resolved.clamp(min=0), out=out)

    def merge_features(self, hidden: Tensor, rows: Tensor, features: Tensor) -> None:
        hidden.index_copy_(0, rows, features)

    def project_qkv(
        self, hidden: Tensor, attention: Attention, table: Tensor, cache: Tensor, step: Step
    ) -> Tensor:
        """Norm, projection, rotation and the KV write. Returns [rows, heads + 2 * kv_heads, head_dim].

        The cache is one layer's: [pages, 2, kv_heads, PAGE_SIZE, head_dim].
        """
        heads, kv_heads = attention.heads, attention.kv_heads
        qkv = self.project(self.rms_norm(hidden, attention.norm), attention.qkv)
        qkv = qkv.unflatten(-1, (-1, attention.head_dim))
        if attention.q_norm and attention.k_norm:
            qkv[:, :heads] = self.rms_norm(qkv[:, :heads], attention.q_norm)
            qkv[:, heads:-kv_heads] = self.rms_norm(qkv[:, heads:-kv_heads], attention.k_norm)
        self.rotate(qkv[:, :-kv_heads], table)
        cache[step.slots // PAGE_SIZE, :, :, step.slots % PAGE_SIZE] = qkv[:, heads:].unflatten(1, (2, -1))
        return qkv

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, step: Step) -> Tensor:
        """Causal attention over the cache, [rows, heads * head_dim]."""
        out = qkv.new_empty(len(qkv), attention.heads, attention.head_dim)
        if short := step.short_rows:
            self.attend_paged(qkv[:short, : attention.heads], attention, cache, step, out)
        for run in step.long_runs:
            rows = slice(run.first_row, run.first_row + run.rows)
            result = self.attend_run(qkv[rows], attention, cache, step.page_table[run.table], run, out[rows])
            if run.rows == len(out):
                return result.flatten(1)
            out[rows] = result  # free if it is there already
        return out.flatten(1)

    def attend_paged(
        self, queries: Tensor, attention: Attention, cache: Tensor, step: Step, out: Tensor
    ) -> None:
        """Fills the first rows of `out`."""
        out[: len(queries)] = reference_attention.paged(queries, cache, step, attention.window)

    def attend_run(
        self, qkv: Tensor, attention: Attention, cache: Tensor, pages: Tensor, run: Run, out: Tensor
    ) -> Tensor:
        """The result may be written in `out`."""
        if run.cached:
            keys, values = reference_attention.gather(cache, pages, run.cached + run.rows)
        else:
            keys, values = qkv[:, attention.heads :].chunk(2, dim=1)
        return self.attend_causal(qkv[:, : attention.heads], keys, values, attention.window)

    def attend_causal(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        """[tokens, heads, head_dim] each; the queries belong to the last keys."""
        return reference_attention.causal(queries, keys, values, window)

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> Tensor:
        """residual + projection. May overwrite `residual`."""
        return residual.add_(self.project(x, linear))

    def project_gated(self, hidden: Tensor, norm: Norm, gate_up: Linear) -> Tensor:
        return self.gate(self.project(self.rms_norm(hidden, norm), gate_up))

    def feed_forward(self, hidden: Tensor, norm: Norm, gate_up: Linear, down: Linear) -> Tensor:
        """hidden + its gated MLP. May overwrite `hidden`."""
        return self.project_add(self.project_gated(hidden, norm, gate_up), down, hidden)

    def project_logits(self, hidden: Tensor, norm: Norm, head: Linear) -> Tensor:
        return self.project(self.rms_norm(hidden, norm), head).float()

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
        image = Image.fromarray(pixels.cpu().numpy())
        return self.upload(np.asarray(image.resize((width, height), Image.Resampling[kind.upper()])))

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
