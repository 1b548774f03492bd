"""The operations on CUDA, for bfloat16 and float16."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastlook._errors import FastlookWarning
from fastlook._kernels import resampling, rowwise
from fastlook._kernels.elementwise import for_each
from fastlook._kernels.launcher import MAX_STRUCT_BYTES, Card, Launcher
from fastlook._kernels.linear import Epilogue, Heads
from fastlook._kernels.packing import Matrix, pack
from fastlook._kernels.rowwise import Source
from fastlook._kernels.tiling import ROW_BUCKETS
from fastlook._ops.cuda_attention import CudaAttention
from fastlook._ops.cuda_products import Products
from fastlook._ops.types import Activation, Attention, Filter, Linear, Norm, Step
from fastlook._quant.weight import Fp8Weight, Weight

_MOST_PIXELS_ON_DEVICE = 2**24  # larger images are first resized on the host, to the same result
_MOST_KEPT_TAPS = 16
_NO_FP8_CORES = "fp8 tensor cores need sm_89 and bfloat16, so prompts are read no faster than in int8."


class CudaOps(CudaAttention):
    """Needs widths that are multiples of 16, as `choose_ops` checks for the decoder."""

    reads_host_memory = True
    replays = True
    rounds_int4_head = True

    def __init__(self, device: torch.device, dtype: torch.dtype, launcher: Launcher | None = None) -> None:
        if launcher is None:
            card = Card.of(device)
            launcher = Launcher(card, device, dtype, pdl=card.architecture >= 90)
        super().__init__(device, dtype, launcher)
        self._products = Products(launcher)
        self._taps: dict[tuple[int, int, Filter], Tensor] = {}

    def compile_kernels(self, rehearse: Callable[[tuple[int, ...]], None]) -> None:
        self.launcher.compile_ahead(lambda: rehearse((*ROW_BUCKETS, self.short_run + 16)))

    def replay(self, name: Hashable, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if self.graphs is None:
            return function(x)
        if captured := self.graphs.find((name, x.shape)):
            return captured.replay((x,))
        return self.graphs.run_and_capture((name, x.shape), function, (x,))

    def write(self, words: np.ndarray, out: Tensor | None = None) -> Tensor:
        if words.nbytes > MAX_STRUCT_BYTES:
            return super().write(words, out)
        if out is None:
            out = torch.empty(words.shape, dtype=torch.int32, device=self.device)
        for_each(self.launcher, "write_words", words.size, out, words.tobytes())
        return out

    def download(self, words: Tensor) -> Tensor:
        out = torch.empty(words.shape, dtype=torch.int32, pin_memory=self._on_cuda)
        for_each(self.launcher, "copy_words", words.numel(), words, out)
        return out

    # Building blocks

    def prepare(self, weight: Weight, bias: Tensor | None = None) -> Linear[Any]:
        if isinstance(weight, Fp8Weight) and not self._products.has_fp8_cores:
            warnings.warn(_NO_FP8_CORES, FastlookWarning, stacklevel=1)
        return Linear(pack(weight), bias)

    def project(self, x: Tensor, linear: Linear[Matrix]) -> Tensor:
        return self._products.many_rows(x, linear)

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

    def gate(self, x: Tensor) -> Tensor:
        if not _in_whole_octets(x) or x.shape[1] % 16:
            return super().gate(x)
        return rowwise.transform_rows(self.launcher, x, Source.GATED)[0]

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
            rowwise.rotate(self.launcher, x, table.contiguous())

    # The decoder

    def rebase(self, tokens: Tensor, step: Step, assumptions: Tensor, sampled: Tensor) -> None:
        given = assumptions, assumptions.shape[1], sampled
        fields = step.positions, step.positions.stride(0), step.slots, step.lengths, step.cached, step.tables
        table = step.page_table, step.page_table.stride(0)
        for_each(self.launcher, "rebase", len(assumptions), *given, tokens, *fields, *table)

    def embed(self, tokens: Tensor, sampled: Tensor, table: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = tokens.new_empty(len(tokens), table.shape[1], dtype=table.dtype)
        for_each(self.launcher, "embed", out.numel() // 8, tokens, sampled, table, table.shape[1] // 8, out)
        return out

    def project_qkv(
        self, hidden: Tensor, attention: Attention, table: Tensor, cache: Tensor, step: Step
    ) -> Tensor:
        heads = Heads(attention.heads, attention.kv_heads, attention.head_dim)
        linear, norm = attention.qkv, attention.norm
        shape = (len(hidden), heads.heads + 2 * heads.kv_heads, heads.head_dim)
        q_norm, k_norm = attention.q_norm, attention.k_norm
        norms = (q_norm.weight, k_norm.weight, float(q_norm.eps)) if q_norm and k_norm else None
        if not self._products.fuses(hidden, linear):
            qkv = self._products.many_rows(hidden, linear, norm).view(shape)
        elif norms:  # a head's norm needs all of it, and a tile holds 16 features
            qkv = self._products.few_rows(hidden, linear, hidden.new_empty(shape), Epilogue.STORE, norm)
        else:
            out, rotary = hidden.new_empty(shape), (table, step.slots, cache)
            return self._products.few_rows(
                hidden, linear, out, Epilogue.ROTATE_AND_CACHE, norm, heads, rotary
            )
        rowwise.rotate(self.launcher, qkv, table, norms, step.slots, cache)
        return qkv

    def project_add(self, x: Tensor, linear: Linear[Matrix], residual: Tensor) -> Tensor:
        if self._products.fuses(x, linear) and x.shape[1] % 8 == 0 and residual.is_contiguous():
            return self._products.few_rows(x, linear, residual, Epilogue.ADD)
        return self._products.add_many_rows(x, linear, residual)

    def project_gated(self, hidden: Tensor, norm: Norm, gate_up: Linear[Matrix]) -> Tensor:
        if not self._products.fuses(hidden, gate_up):
            return self.gate(self._products.many_rows(hidden, gate_up, norm))
        out = hidden.new_empty(len(hidden), gate_up.weight.rows // 2)
        return self._products.few_rows(hidden, gate_up, out, Epilogue.GATE, norm)

    def feed_forward(
        self, hidden: Tensor, norm: Norm, gate_up: Linear[Matrix], down: Linear[Matrix]
    ) -> Tensor:
        products = self._products
        if products.fuses(hidden, gate_up) or not products.runs_in_fp8(down.weight):
            return super().feed_forward(hidden, norm, gate_up, down)
        return hidden.add_(products.in_fp8(products.many_rows(hidden, gate_up, norm), down, Source.GATED))

    def project_logits(self, hidden: Tensor, norm: Norm, head: Linear[Matrix]) -> Tensor:
        if not self._products.fuses(hidden, head):
            return self._products.many_logits(hidden, head, norm)
        out = hidden.new_empty(len(hidden), head.weight.rows, dtype=torch.float32)
        return self._products.few_rows(hidden, head, out, Epilogue.LOGITS, norm)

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


def _in_whole_octets(x: Tensor) -> bool:
    return x.dim() == 2 and x.shape[1] % 8 == 0 and x.is_contiguous() and x.element_size() == 2


def _resizes_on_device(shape: tuple[int, ...]) -> bool:
    """Pillow takes the axes of a very tall image in the other order, which rounds differently."""
    height, width = shape[:2]
    return height * width <= _MOST_PIXELS_ON_DEVICE and height <= 100 * width
