"""The operations on a CPU, for any dtype and any quantized weight."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, get_num_threads

from fastlook._kernels.cpu.arithmetic import KINDS
from fastlook._kernels.cpu.block_attention import BlockAttention
from fastlook._kernels.cpu.compiler import Compiler, Function
from fastlook._kernels.cpu.delta import DeltaRun
from fastlook._kernels.cpu.paged_attention import SPLIT, PagedAttention
from fastlook._kernels.cpu.processor import Processor, this_processor
from fastlook._kernels.cpu.rowwise import Activate, RmsNorm, RotateAndCache
from fastlook._kernels.cpu.scratch import Scratch
from fastlook._ops import cpu_matmul, cpu_sampling, reference_delta
from fastlook._ops.cpu_replay import Recording, record
from fastlook._ops.reference import Ops
from fastlook._ops.types import PAGE_SIZE, Activation, Attention, Batch, GatedDelta, Linear, LinearSpec, Norm
from fastlook._quant.weight import Weight

_MOST_REPLAYED_ROWS = 8  # a recording keeps its buffers, and beside more rows Python's time is little
_RECORDED_SHAPES = 8


class CpuOps(Ops):
    def __init__(self, device: torch.device, dtype: torch.dtype, processor: Processor | None = None) -> None:
        super().__init__(device, dtype)
        processor = processor or this_processor()
        self._kind, self._compiler, self._scratch = KINDS[dtype], Compiler(processor), Scratch()
        self._matmuls = cpu_matmul.Matmuls(self._compiler, self._scratch, dtype)
        self._pairs = dtype == torch.bfloat16 and processor.multiplies_bfloat16
        self._rotations: dict[Attention, Function] = {}
        self._paged: dict[Attention, tuple[Function, int]] = {}  # with the scratch of one split of one row
        self._recordings = lru_cache(_RECORDED_SHAPES)(lambda *shape: dict[Any, Recording | None]())

    def run_block(
        self, block: Any, cache: Tensor, batch: Batch, wanted: Tensor | None, *rows: Tensor
    ) -> Tensor:
        """Calling its kernels from Python would take a third of a small model's step."""
        run, count = partial(block, self, cache, batch, wanted, *rows), batch.short_rows
        is_plain = wanted is None and self.adapters is None and not (self.group or batch.long_runs)
        if not is_plain or count > _MOST_REPLAYED_ROWS:
            return run()
        inputs = *rows, cache, batch.fields, batch.page_tables
        recordings = self._recordings(count, _splits(batch), *map(Tensor.stride, inputs))
        if block not in recordings:
            result, recordings[block] = record(self._compiler, run, inputs)
            return result
        if not (recording := recordings[block]):
            return run()
        recording.replay(inputs)
        return rows[0]

    # Building blocks

    def prepare(self, weight: Weight, bias: Tensor | None = None) -> Linear[Any]:
        return cpu_matmul.prepare(weight, bias)

    def _readable(self, x: Tensor) -> Tensor:
        """Kernels take bare addresses, and would run past the end of a narrower dtype."""
        assert x.dtype is self.dtype
        return x.contiguous()

    def _is_few(self, x: Tensor) -> bool:
        return x.dim() == 2 and x.shape[0] <= self._matmuls.most_rows

    def matmul(self, x: Tensor, linear: Any) -> Tensor:
        if not self._is_few(x):
            return self._matmuls.many_rows(x, linear)
        return self._matmuls.few_rows(x, linear, x.new_empty(x.shape[0], linear.matrix.rows), "store")

    def linear(self, x: Tensor, linear: Any, spec: LinearSpec) -> Tensor:
        is_few, is_adapted = self._is_few(x), linear.low_rank and self.adapters is not None
        if is_adapted or (not is_few and spec.residual is None):
            return super().linear(x, linear, spec)
        if not is_few:
            return self._matmuls.many_rows(
                self.rms_norm(x, spec.norm) if spec.norm else x, linear, spec.residual
            )
        multiply, rows, features = self._matmuls.few_rows, x.shape[0], linear.matrix.rows
        if spec.residual is not None:
            return multiply(x, linear, spec.residual.contiguous(), "add", spec.norm)
        if spec.gate and spec.gate != "gelu" and spec.factor is None:
            return multiply(x, linear, x.new_empty(rows, features // 2), spec.gate, spec.norm)
        if spec.logits:
            return multiply(x, linear, x.new_empty(rows, features, dtype=torch.float32), "logits", spec.norm)
        return self.epilogue(multiply(x, linear, x.new_empty(rows, features), "store", spec.norm), spec)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        x, width = self._readable(x), x.shape[-1]
        out, function = torch.empty_like(x), self._compiler.function(RmsNorm(self._kind, width, norm.eps))
        function(get_num_threads(), x.data_ptr(), norm.weight.data_ptr(), out.data_ptr(), x.numel() // width)
        return out

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "gelu":
            return super().activate(x, activation)
        x, width = self._readable(x), x.shape[-1]
        function = self._compiler.function(Activate(self._kind, width, activation))
        function(get_num_threads(), x.data_ptr(), x.data_ptr(), x.numel() // width)
        return x

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "gelu":
            return super().gate(x, activation)
        x, width = self._readable(x), x.shape[-1] // 2
        out = x.new_empty(*x.shape[:-1], width)
        function = self._compiler.function(Activate(self._kind, width, activation, gated=True))
        function(get_num_threads(), x.data_ptr(), out.data_ptr(), out.numel() // width)
        return out

    # The decoder

    def rotate_and_cache(
        self, y: Tensor, attention: Attention, table: Tensor, cache: Tensor | None, slots: Tensor | None
    ) -> Tensor:
        if cache is None or slots is None:
            return super().rotate_and_cache(y, attention, table, cache, slots)
        if attention not in self._rotations:
            eps = attention.q_norm.eps if attention.q_norm else None
            kernel = RotateAndCache(*self._shape_of(attention), table.shape[1], eps)
            own = replace(kernel, kv_heads=0) if attention.layout == "q" else kernel
            self._rotations[attention] = self._compiler.function(own)
        gains = (norm.weight.data_ptr() if norm else 0 for norm in (attention.q_norm, attention.k_norm))
        qkv, table = self._as_qkv(y, attention), table.contiguous()
        places = (cache.data_ptr(), table.data_ptr(), slots.data_ptr())
        self._rotations[attention](get_num_threads(), qkv.data_ptr(), *gains, *places, qkv.shape[0])
        return qkv

    def _shape_of(self, attention: Attention) -> tuple[str, int, int, int, int]:
        return self._kind, attention.heads, attention.kv_heads, attention.head_dim, PAGE_SIZE

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        """Spares decoding the cost of making views."""
        if batch.long_runs:
            return super().attend(qkv, attention, cache, batch)
        out = qkv.new_empty(qkv.shape[0], attention.heads * attention.head_dim)
        self.attend_paged(qkv, attention, cache, batch, out)
        return out

    def attend_paged(
        self, queries: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor
    ) -> None:
        if attention not in self._paged:
            kernel = PagedAttention(*self._shape_of(attention), attention.window, attention.scale)
            self._paged[attention] = self._compiler.function(kernel), attention.heads * kernel.part_floats
        function, floats = self._paged[attention]
        rows, splits, pages = queries.shape[0], _splits(batch), batch.pages[attention.group]
        function(
            get_num_threads(),
            queries.data_ptr(),
            cache.data_ptr(),
            out.data_ptr(),
            batch.lengths.data_ptr(),
            batch.tables.data_ptr(),
            pages.data_ptr(),
            self._scratch.address(rows * splits * floats),
            rows,
            splits,
            queries.stride(0),
            pages.stride(0),
        )

    def attend_causal(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        return self._attend_blocks(queries[None], keys[None], values[None], attention)[0]

    def _attend_blocks(
        self, queries: Tensor, keys: Tensor, values: Tensor, causal: Attention | None
    ) -> Tensor:
        assert queries.dtype is keys.dtype is values.dtype is self.dtype
        inputs = [x if _is_in_rows(x) else x.contiguous() for x in (queries, keys, values)]
        (tiles, rows, heads, head_dim), (length, kv_heads) = queries.shape, keys.shape[1:3]
        window, scale = (causal.window, causal.scale) if causal else (None, head_dim**-0.5)
        kernel = BlockAttention(self._kind, heads, kv_heads, head_dim, scale, causal is not None, self._pairs)
        out = queries.new_empty(queries.shape)
        self._compiler.function(kernel)(
            get_num_threads(),
            *(x.data_ptr() for x in (*inputs, out)),
            *(x.stride(0) // x.shape[1] if x.shape[1] == 1 else x.stride(1) for x in inputs),
            tiles,
            rows,
            length,
            min(window or length, length),
            self._scratch.address(kernel.scratch_floats(tiles, length)),
        )
        return out

    def gated_delta(self, x: Tensor, gates: Tensor, delta: GatedDelta, cache: Tensor, batch: Batch) -> Tensor:
        shape = delta.key_heads, delta.heads, delta.head_dim
        function = self._compiler.function(
            DeltaRun(self._kind, *shape, delta.eps, PAGE_SIZE, tuple(delta.layout(*shape)[1]))
        )
        out, pages = x.new_zeros(len(x), delta.heads * delta.head_dim), batch.pages[delta.group]
        assert x.dtype is gates.dtype is self.dtype and x.stride(1) == gates.stride(1) == 1
        first = 0
        for cached, table, count in reference_delta.runs(batch):
            function(
                get_num_threads(),
                *(_row_address(each, first) for each in (x, gates, out)),
                delta.parameters.data_ptr(),
                cache.data_ptr(),
                _row_address(pages, table),
                *(each.stride(0) for each in (x, gates, cache)),
                cached,
                count,
            )
            first += count
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        return cpu_sampling.sample(logits, settings)

    # Images

    def attend_patches(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return self._attend_blocks(queries, keys, values, None)


def _splits(batch: Batch) -> int:
    return -(-batch.page_tables.shape[2] * PAGE_SIZE // SPLIT)


def _is_in_rows(x: Tensor) -> bool:
    """Whether [tiles, rows, heads, head_dim] is a list of evenly spaced rows, each of them contiguous."""
    tiles, rows, heads, head_dim = x.shape
    spaced = tiles == 1 or rows == 1 or x.stride(0) == rows * x.stride(1)
    return spaced and x.stride(3) == 1 and (heads == 1 or x.stride(2) == head_dim)


def _row_address(x: Tensor, row: int) -> int:
    return x.data_ptr() + row * x.stride(0) * x.itemsize
