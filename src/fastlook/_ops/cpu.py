"""The operations on a CPU, for any dtype and any quantized weight."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from fastlook._kernels.cpu.arithmetic import KINDS
from fastlook._kernels.cpu.block_attention import BlockAttention
from fastlook._kernels.cpu.compiler import Compiler, Function
from fastlook._kernels.cpu.paged_attention import SPLIT, PagedAttention
from fastlook._kernels.cpu.processor import Processor, this_processor
from fastlook._kernels.cpu.rowwise import Activate, RmsNorm, RotateAndCache
from fastlook._kernels.cpu.scratch import Scratch
from fastlook._ops import cpu_products, cpu_sampling
from fastlook._ops.reference import Ops
from fastlook._ops.types import PAGE_SIZE, Activation, Attention, Linear, Norm, Step
from fastlook._quant.weight import Weight


class CpuOps(Ops):
    def __init__(self, device: torch.device, dtype: torch.dtype, processor: Processor | None = None) -> None:
        super().__init__(device, dtype)
        processor = processor or this_processor()
        self._kind, self._compiler, self._scratch = KINDS[dtype], Compiler(processor), Scratch()
        self._products = cpu_products.Products(self._compiler, self._scratch, dtype)
        self._pairs = dtype == torch.bfloat16 and processor.multiplies_bfloat16
        self._pytorch_attends_faster = dtype == torch.bfloat16 and processor.has_matrix_unit
        self._layers: dict[Attention, tuple[Function, Function, int]] = {}

    # Building blocks

    def prepare(self, weight: Weight, bias: Tensor | None = None) -> Linear[Any]:
        return cpu_products.prepare(weight, bias)

    def _readable(self, x: Tensor) -> Tensor:
        """Kernels take bare addresses, and would run past the end of a narrower dtype."""
        assert x.dtype is self.dtype
        return x.contiguous()

    def _is_few(self, x: Tensor) -> bool:
        return x.dim() == 2 and x.shape[0] <= self._products.most_rows

    def project(self, x: Tensor, linear: Any) -> Tensor:
        if not self._is_few(x):
            return self._products.many_rows(x, linear)
        return self._products.few_rows(x, linear, x.new_empty(x.shape[0], linear.matrix.rows), "store")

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

    def gate(self, x: Tensor) -> Tensor:
        x, width = self._readable(x), x.shape[-1] // 2
        out = x.new_empty(*x.shape[:-1], width)
        function = self._compiler.function(Activate(self._kind, width, "silu", gated=True))
        function(get_num_threads(), x.data_ptr(), out.data_ptr(), out.numel() // width)
        return out

    # The decoder

    def _kernels_of(self, attention: Attention) -> tuple[Function, Function, int]:
        """A layer's rotation, its paged attention, and the scratch that one split of one row takes."""
        if attention not in self._layers:
            shape = (self._kind, attention.heads, attention.kv_heads, attention.head_dim, PAGE_SIZE)
            rotate = RotateAndCache(*shape, attention.q_norm.eps if attention.q_norm else None)
            paged = PagedAttention(*shape, attention.window)
            functions = self._compiler.function(rotate), self._compiler.function(paged)
            self._layers[attention] = *functions, attention.heads * paged.part_floats
        return self._layers[attention]

    def project_qkv(
        self, hidden: Tensor, attention: Attention, table: Tensor, cache: Tensor, step: Step
    ) -> Tensor:
        shape = (hidden.shape[0], attention.heads + 2 * attention.kv_heads, attention.head_dim)
        linear: Any = attention.qkv
        if self._is_few(hidden):
            qkv = self._products.few_rows(hidden, linear, hidden.new_empty(shape), "store", attention.norm)
        else:
            qkv = self._products.many_rows(self.rms_norm(hidden, attention.norm), linear).view(shape)
        gains = (norm.weight.data_ptr() if norm else 0 for norm in (attention.q_norm, attention.k_norm))
        table = table.contiguous()
        places = (cache.data_ptr(), table.data_ptr(), step.slots.data_ptr())
        self._kernels_of(attention)[0](get_num_threads(), qkv.data_ptr(), *gains, *places, shape[0])
        return qkv

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, step: Step) -> Tensor:
        """Spares decoding the cost of making views."""
        if step.long_runs:
            return super().attend(qkv, attention, cache, step)
        out = qkv.new_empty(qkv.shape[0], attention.heads * attention.head_dim)
        self.attend_paged(qkv, attention, cache, step, out)
        return out

    def attend_paged(
        self, queries: Tensor, attention: Attention, cache: Tensor, step: Step, out: Tensor
    ) -> None:
        _, function, floats = self._kernels_of(attention)
        rows, pages = queries.shape[0], step.page_table
        splits = -(-pages.shape[1] * PAGE_SIZE // SPLIT)
        function(
            get_num_threads(),
            queries.data_ptr(),
            cache.data_ptr(),
            out.data_ptr(),
            step.lengths.data_ptr(),
            step.tables.data_ptr(),
            pages.data_ptr(),
            self._scratch.address(rows * splits * floats),
            rows,
            splits,
            queries.stride(0),
            pages.stride(0),
        )

    def attend_causal(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        if self._pytorch_attends_faster:
            return super().attend_causal(queries, keys, values, window)
        return self._attend_blocks(queries[None], keys[None], values[None], True, window)[0]

    def _attend_blocks(
        self, queries: Tensor, keys: Tensor, values: Tensor, causal: bool, window: int | None = None
    ) -> Tensor:
        assert queries.dtype is keys.dtype is values.dtype is self.dtype
        inputs = [x if _is_in_rows(x) else x.contiguous() for x in (queries, keys, values)]
        (tiles, rows, heads, head_dim), (length, kv_heads) = queries.shape, keys.shape[1:3]
        kernel = BlockAttention(self._kind, heads, kv_heads, head_dim, causal, self._pairs)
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

    def project_add(self, x: Tensor, linear: Any, residual: Tensor) -> Tensor:
        if self._is_few(x):
            return self._products.few_rows(x, linear, residual.contiguous(), "add")
        return residual.add_(self._products.many_rows(x, linear))

    def project_gated(self, hidden: Tensor, norm: Norm, gate_up: Any) -> Tensor:
        if not self._is_few(hidden):
            return super().project_gated(hidden, norm, gate_up)
        out = hidden.new_empty(hidden.shape[0], gate_up.matrix.rows // 2)
        return self._products.few_rows(hidden, gate_up, out, "gate", norm)

    def project_logits(self, hidden: Tensor, norm: Norm, head: Any) -> Tensor:
        if not self._is_few(hidden):
            return super().project_logits(hidden, norm, head)
        out = hidden.new_empty(hidden.shape[0], head.matrix.rows, dtype=torch.float32)
        return self._products.few_rows(hidden, head, out, "logits", norm)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        return cpu_sampling.sample(logits, settings)

    # Images

    def attend_patches(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self._pytorch_attends_faster:
            return super().attend_patches(queries, keys, values)
        return self._attend_blocks(queries, keys, values, False)


def _is_in_rows(x: Tensor) -> bool:
    """Whether [tiles, rows, heads, head_dim] is a list of evenly spaced rows, each of them contiguous."""
    tiles, rows, heads, head_dim = x.shape
    spaced = tiles == 1 or rows == 1 or x.stride(0) == rows * x.stride(1)
    return spaced and x.stride(3) == 1 and (heads == 1 or x.stride(2) == head_dim)
