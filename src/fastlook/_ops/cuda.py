"""The operations on CUDA, for bfloat16 and float16."""

import platform
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastlook._errors import FastlookWarning
from fastlook._kernels import low_rank, resampling, rowwise
from fastlook._kernels.delta import DeltaKernels, Inputs
from fastlook._kernels.elementwise import for_each
from fastlook._kernels.launcher import MAX_STRUCT_BYTES, Card, Launcher
from fastlook._kernels.linear import GATED_ROWS
from fastlook._kernels.packing import Matrix, pack
from fastlook._kernels.rowwise import Source
from fastlook._kernels.tiling import ROW_BUCKETS
from fastlook._ops.cuda_attention import CudaAttention
from fastlook._ops.cuda_experts import Mixtures
from fastlook._ops.cuda_matmul import Matmuls
from fastlook._ops.experts import Mixture
from fastlook._ops.fp8_cache import is_fp8
from fastlook._ops.types import (
    AHEAD,
    LENGTHS,
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    Filter,
    GatedDelta,
    Linear,
    LinearSpec,
    Norm,
    PostNorm,
    Rotation,
)
from fastlook._quant.weight import Fp8Weight, Weight

_MOST_PIXELS_ON_DEVICE = 2**24  # larger images are first resized on the host, to the same result
_MOST_KEPT_TAPS = 16
_NO_FP8_CORES = "fp8 tensor cores need sm_89 and bfloat16, so prompts are read no faster than in int8."


class CudaOps(CudaAttention):
    """Needs widths that are multiples of 16, as `choose_ops` checks for the decoder."""

    replays = True
    rounds_int4_head = rounds_drafters = True

    def __init__(self, device: torch.device, dtype: torch.dtype, launcher: Launcher | None = None) -> None:
        if launcher is None:
            card = Card.of(device)
            launcher = Launcher(card, device, dtype, pdl=card.architecture >= 90)
        super().__init__(device, dtype, launcher)
        self._maps_pinned_memory = "microsoft" not in platform.release().lower()  # WSL does not promise to
        self.reads_host_memory = self._maps_pinned_memory and not launcher.card.is_integrated
        self._matmuls = Matmuls(launcher)
        self._deltas: dict[tuple[int, int, int], DeltaKernels] = {}
        self._mixtures = Mixtures(launcher)
        self._taps: dict[tuple[int, int, Filter], Tensor] = {}

    def compile_kernels(self, warm_up: Callable[..., None]) -> None:
        # So few patches take the kernels for few rows.
        pictures = (64, 64, 1), (128, 64, 2), (128, 128, 4), (256, 128, 8), (256, 256, 16)
        matmuls, long_run = self._matmuls, self.short_run + 16

        def meet_all() -> None:
            warm_up((long_run,), pictures[-1:])  # first, since their attention takes longest to compile
            warm_up((*ROW_BUCKETS, self.short_run), pictures[:-1])
            passes, matmuls.most_passes = matmuls.most_passes, 0  # as in a longer run than may fit
            warm_up((long_run,), pictures[:2])
            padding, matmuls.most_padding = matmuls.most_padding, GATED_ROWS
            warm_up((long_run,), ())
            matmuls.most_passes, matmuls.most_padding = passes, padding

        self.launcher.compile_ahead(meet_all)

    def replay(self, name: Hashable, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x) if self.graphs is None else self.graphs.run((name, x.shape), function, (x,))

    def write(self, words: np.ndarray, out: Tensor | None = None) -> Tensor:
        if words.nbytes > MAX_STRUCT_BYTES:
            return super().write(words, out)
        if out is None:
            out = torch.empty(words.shape, dtype=torch.int32, device=self.device)
        for_each(self.launcher, "write_words", words.size, out, words.tobytes())
        return out

    def download(self, words: Tensor) -> Tensor:
        if not self._maps_pinned_memory:
            return super().download(words)
        out = torch.empty(words.shape, dtype=torch.int32, pin_memory=self._on_cuda)
        for_each(self.launcher, "copy_words", words.numel(), words, out)
        return out

    # Building blocks

    def prepare(self, weight: Weight, bias: Tensor | None = None) -> Linear[Any]:
        if isinstance(weight, Fp8Weight) and not weight.group_size and not self._matmuls.has_fp8_cores:
            warnings.warn(_NO_FP8_CORES, FastlookWarning, stacklevel=1)
        return Linear(pack(weight), bias)

    def matmul(self, x: Tensor, linear: Linear[Matrix]) -> Tensor:
        return self._matmuls.many_rows(x, linear)

    def keep_unpacked(self, linears: Sequence[Linear[Matrix]], room: int) -> int:
        return self._matmuls.keep_unpacked([linear.weight for linear in linears], room)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        if not _in_whole_octets(x):
            return super().rms_norm(x, norm)
        return rowwise.transform_rows(self.launcher, x, Source.NORMALIZED, norm.weight, norm.eps)[0]

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        if not _in_whole_octets(x):
            return super().layer_norm(x, norm, bias)
        return rowwise.transform_rows(
            self.launcher, x, Source.STANDARDIZED, norm.weight, norm.eps, bias=bias
        )[0]

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation != "quick_gelu" or not _in_whole_octets(x):
            return super().activate(x, activation)
        for_each(self.launcher, "quick_gelu", x.numel() // 8, x)
        return x

    def matmul_and_activate(self, x: Tensor, linear: Linear[Matrix], activation: Activation) -> Tensor:
        if activation != "gelu_tanh" or linear.bias is None or not x.is_cuda:
            return super().matmul_and_activate(x, linear, activation)
        x, dense = self._matmuls.dense_operands(x, linear.weight)
        return torch._addmm_activation(linear.bias, x, dense.T, use_gelu=True)  # on CUDA that GELU is tanh's

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        if not _in_whole_octets(x) or x.shape[1] % 16:
            return super().gate(x, activation)
        return rowwise.transform_rows(self.launcher, x, Source.GATED, activation=activation)[0]

    def rotary_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor, gain: float) -> Tensor:
        positions = positions.int().contiguous()
        out = frequencies.new_empty(positions.shape[1], len(frequencies), 2)
        arguments = (
            positions,
            positions.stride(0),
            frequencies,
            axes.int(),
            len(frequencies),
            float(gain),
            out,
        )
        for_each(self.launcher, "rotary_table", out.numel() // 2, *arguments)
        return out

    def rotate(self, x: Tensor, table: Tensor) -> None:
        if x.shape[2] % 4 or x.stride()[1:] != (x.shape[2], 1):
            super().rotate(x, table)
        else:
            rowwise.rotate(self.launcher, x, table.contiguous(), x, x.shape[1])

    def norm_and_rotate(self, x: Tensor, norm: Norm, table: Tensor) -> None:
        if x.shape[2] % 4 or x.stride()[1:] != (x.shape[2], 1):
            super().norm_and_rotate(x, norm, table)
        else:
            norms = norm.weight, None, None
            rowwise.rotate(self.launcher, x, table.contiguous(), x, x.shape[1], norms, norm.eps)

    def linear(self, x: Tensor, linear: Linear[Matrix], spec: LinearSpec) -> Tensor:
        matmuls, residual = self._matmuls, spec.residual
        if matmuls.fuses(x, linear) and (residual is None or residual.is_contiguous()):
            if (terms := self._low_rank(x, linear, spec.norm)) is not None:
                linear = Linear(linear.weight, terms)
            if spec.rotation is None or _turns_in_tiles(spec.rotation):
                return matmuls.few_rows(x, linear, spec)
            return self.epilogue(matmuls.few_rows(x, linear, LinearSpec(spec.norm)), spec)
        if spec.logits and linear.weight.format.has_slabs:
            return matmuls.many_logits(x, linear, spec.norm)
        is_adapted = linear.low_rank and self.adapters is not None
        if spec.gate and spec.factor is None and not is_adapted and matmuls.gates_many_rows(x, linear):
            return matmuls.gate_many_rows(x, linear.weight, spec.norm, spec.gate)
        if residual is not None and linear.bias is None and not matmuls.runs_in_fp8(linear.weight):
            ordered, dense = matmuls.dense_operands(x, linear.weight, spec.norm)
            y, after = residual.addmm_(ordered, dense.T).contiguous(), LinearSpec()
        else:
            y, after = matmuls.many_rows(x, linear, spec.norm), spec
        self._low_rank(x, linear, spec.norm, onto=y)
        return self.epilogue(y, after)

    def _low_rank(
        self, x: Tensor, linear: Linear, norm: Norm | None, onto: Tensor | None = None
    ) -> Tensor | None:
        """What the rows' adapters add, if any do: `onto` a result, or else to the bias."""
        if not linear.low_rank or self.adapters is None:
            return None
        gains, bias = (norm.weight, norm.eps) if norm else None, linear.bias if onto is None else None
        return low_rank.apply(self.launcher, x, *linear.low_rank, self.adapters, gains, bias, onto)

    def add_normed(self, residual: Tensor, post: PostNorm, *results: Tensor) -> Tensor:
        if not all(map(_in_whole_octets, (residual, *results))):
            return super().add_normed(residual, post, *results)
        weights = [norm.weight for norm in (post.norm, *post.branches)]
        rowwise.add_normed(self.launcher, residual, results, weights, post.norm.eps, post.scale)
        return residual

    def cap_logits(self, logits: Tensor, cap: float) -> Tensor:
        for_each(self.launcher, "cap_logits", logits.numel(), logits, float(cap))
        return logits

    # The decoder

    def accept(self, sampled: Tensor, drafts: Tensor) -> Tensor:
        out = torch.empty_like(sampled)
        for_each(self.launcher, "accept", len(sampled), sampled, drafts, out)
        return out

    def rebase(self, batch: Batch, moves: Tensor, accepted: Tensor) -> None:
        fields, tables = batch.fields, batch.page_tables
        layout = fields, fields.stride(0), tables, len(tables), tables.stride(0), tables.stride(1)
        for_each(self.launcher, "rebase", len(moves), moves, accepted, *layout)

    def embed(
        self, tokens: Tensor, sampled: Tensor, table: Tensor, out: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        if out is None:
            out = tokens.new_empty(len(tokens), table.shape[1], dtype=table.dtype)
        arguments = tokens, sampled, table, table.shape[1] // 8, float(scale), out
        for_each(self.launcher, "embed", out.numel() // 8, *arguments)
        return out

    def rotate_and_cache(
        self, y: Tensor, attention: Attention, table: Tensor, cache: Tensor | None, slots: Tensor | None
    ) -> Tensor:
        heads, layout, out = attention.heads, attention.layout, y
        if layout in ("qgkv", "qk"):
            out = y.new_empty(len(y), heads + 2 * attention.kv_heads, attention.head_dim)
        norms = [
            norm.weight if norm else None for norm in (attention.q_norm, attention.k_norm, attention.v_norm)
        ]
        eps = attention.q_norm.eps if attention.q_norm else 0
        rowwise.rotate(self.launcher, y, table, out, heads, norms, eps, slots, cache)
        return out

    def gate_heads(self, attended: Tensor, gates: Tensor) -> Tensor:
        attended = attended.contiguous()
        layout = gates.shape[1], gates.shape[2] // 8, gates.stride(0) // 8, gates.stride(1) // 8
        for_each(self.launcher, "gate_heads", attended.numel() // 8, attended, gates, *layout)
        return attended

    def gated_delta(self, x: Tensor, gates: Tensor, delta: GatedDelta, cache: Tensor, batch: Batch) -> Tensor:
        shape = delta.key_heads, delta.heads, delta.head_dim
        kernels = self._deltas.get(shape) or self._deltas.setdefault(
            shape, DeltaKernels(self.launcher, *shape)
        )
        out, page_table = x.new_empty(len(x), delta.heads * delta.head_dim), batch.pages[delta.group]
        given, fields = Inputs(x, gates, delta.parameters, delta.eps, cache, out), batch.fields[LENGTHS:AHEAD]
        if batch.short_rows:
            kernels.step(given, batch.short_rows, fields, page_table)
        for first, rows, cached, table, _ in batch.long_runs:  # up to a page's edge, whole pages, the rest
            start, stop = first + -cached % PAGE_SIZE, first + rows - (cached + rows) % PAGE_SIZE
            if start > first:
                kernels.step(given.rows(first, start), start - first, fields[:, first:], page_table, True)
            kernels.chunks(given.rows(start, stop), cached + start - first, page_table[table])
            if stop < first + rows:
                kernels.step(
                    given.rows(stop, first + rows), first + rows - stop, fields[:, stop:], page_table, True
                )
        return out

    def mlp(
        self,
        x: Tensor,
        gate_up: Linear[Matrix],
        down: Linear[Matrix],
        spec: LinearSpec,
        residual: Tensor | None,
    ) -> Tensor:
        matmuls = self._matmuls
        if matmuls.fuses(x, gate_up) or not matmuls.runs_in_fp8(down.weight) or self.adapters is not None:
            return super().mlp(x, gate_up, down, spec, residual)
        y = matmuls.in_fp8(matmuls.many_rows(x, gate_up, spec.norm), down, gate=spec.gate)
        return y if residual is None else residual.add_(y)

    def experts(self, x: Tensor, mixture: Mixture, norm: Norm, residual: Tensor | None) -> Tensor:
        return self._mixtures.run(self, x, mixture, norm, residual)

    def mask_logits(self, logits: Tensor, allowed: Tensor) -> None:
        for_each(self.launcher, "mask_logits", logits.numel(), logits, logits.shape[1], allowed)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        return rowwise.sample(self.launcher, logits, settings)

    # Images

    def place_pixels(self, pixels: np.ndarray) -> Tensor:
        return self.upload(pixels) if _resizes_on_device(pixels.shape) else super().place_pixels(pixels)

    def resize(self, pixels: Tensor, width: int, height: int, kind: Filter) -> Tensor:
        if not _resizes_on_device(pixels.shape):
            return super().resize(pixels, width, height, kind)
        pixels = pixels.to(self.device).contiguous()
        for axis, length in ((1, width), (0, height)):
            if pixels.shape[axis] != length:
                taps = self._resampling_taps(pixels.shape[axis], length, kind)
                out = pixels.new_empty(height if axis == 0 else len(pixels), width, 3)
                along = (pixels.shape[axis], length, 3 * width if axis == 0 else 3)
                for_each(self.launcher, "resample", out.numel(), pixels, *along, taps, taps.shape[1] - 1, out)
                pixels = out
        return pixels

    def _resampling_taps(self, *key: *tuple[int, int, Filter]) -> Tensor:
        if key not in self._taps:
            if len(self._taps) == _MOST_KEPT_TAPS:
                self._taps.clear()
            self._taps[key] = self.upload(resampling.taps(*key))
        return self._taps[key]


def _turns_in_tiles(rotation: Rotation) -> bool:
    """A tile holds 16 features, half a head apart. A head's norm or fp8 scale would need all of it."""
    attention, table, cache, _ = rotation
    needs_head = attention.q_norm is not None or is_fp8(cache)
    return not needs_head and attention.layout == "qkv" and 2 * table.shape[1] == attention.head_dim


def _in_whole_octets(x: Tensor) -> bool:
    return x.dim() == 2 and x.shape[1] % 8 == 0 and x.is_contiguous() and x.element_size() == 2


def _resizes_on_device(shape: tuple[int, ...]) -> bool:
    """Pillow takes the axes of a very tall image in the other order, which rounds differently."""
    height, width = shape[:2]
    return height * width <= _MOST_PIXELS_ON_DEVICE and height <= 100 * width
