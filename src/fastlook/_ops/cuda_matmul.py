"""Matmuls on CUDA: one fused kernel for a few rows, and mostly cuBLAS between small kernels for many."""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlook._kernels import rowwise
from fastlook._kernels.launcher import Launcher
from fastlook._kernels.linear import (
    GATED_FEATURES,
    GATED_ROWS,
    Epilogue,
    Fusion,
    Plan,
    gated,
    plan_linear,
    row_buckets,
    unpack,
)
from fastlook._kernels.packing import Format, Matrix
from fastlook._kernels.rowwise import Source
from fastlook._ops.graphs import GRAPH_ROWS
from fastlook._ops.types import Activation, Linear, LinearSpec, Norm


class Matmuls:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.most_passes = 2  # over slabs, which take less time than unpacking them
        self.most_padding = 0.1  # of the rows, beyond which cuBLAS and a gate beat one kernel
        self._kept: dict[Matrix, Tensor] = {}
        self._pass_rows = row_buckets(launcher.card)[-1]
        self._plans: dict[Hashable, Plan] = {}
        self._unpacked = torch.empty(0, dtype=launcher.dtype, device=launcher.device)
        self._mailboxes: list[Tensor] = []  # graphs may still use the smaller ones
        # On some cards PyTorch 2.11 writes bfloat16 into a float16 result.
        self.has_fp8_cores = launcher.card.architecture >= 89 and launcher.dtype == torch.bfloat16

    def fuses(self, x: Tensor, linear: Linear[Matrix]) -> bool:
        return len(x) <= self._most_fused_rows(linear.weight) and x.shape[1] % 8 == 0

    def _most_fused_rows(self, matrix: Matrix) -> int:
        card = self._launcher.card
        if matrix.format != Format.DENSE:
            return 32 if matrix.format == Format.FP8 else self.most_passes * self._pass_rows
        if card.architecture != 90:
            return 8
        # With more rows, blocks that must add up their parts lose to cuBLAS.
        return 128 if self.most_passes and matrix.rows >= 88 * card.multiprocessors else 64

    def few_rows(self, x: Tensor, linear: Linear[Matrix], spec: LinearSpec) -> Tensor:
        """The bias may have a row for each of x."""
        rows, features, fusion = len(x), linear.weight.rows, Fusion()
        if spec.residual is not None:
            out, fusion = spec.residual, Fusion(Epilogue.ADD)
        elif spec.gate and spec.factor is not None:
            out, fusion = spec.factor.contiguous(), Fusion(Epilogue.MULTIPLY, spec.gate)
        elif spec.gate:
            out, fusion = x.new_empty(rows, features // 2), Fusion(Epilogue.GATE, spec.gate)
        elif spec.rotation:
            heads = spec.rotation.attention
            out = x.new_empty(rows, features // heads.head_dim, heads.head_dim)
            fusion = Fusion(Epilogue.ROTATE_AND_CACHE, "silu", heads.heads, heads.kv_heads, heads.head_dim)
        elif spec.logits:
            out, fusion = x.new_empty(rows, features, dtype=torch.float32), Fusion(Epilogue.LOGITS)
        else:
            out = x.new_empty(rows, features)
        rotary = (spec.rotation.table, spec.rotation.slots, spec.rotation.cache) if spec.rotation else ()
        if rows <= (most := self._pass_rows):
            self._launch(x, linear, spec.norm, fusion, out, rotary)
            return out
        for part in (slice(first, first + most) for first in range(0, rows, most)):
            own = (rotary[0][part], rotary[1][part], rotary[2]) if rotary else ()
            bias = linear.bias[part] if linear.bias is not None and linear.bias.dim() == 2 else linear.bias
            self._launch(x[part], Linear(linear.weight, bias), spec.norm, fusion, out[part], own)
        return out

    def _launch(
        self,
        x: Tensor,
        linear: Linear,
        norm: Norm | None,
        fusion: Fusion,
        out: Tensor,
        rotary: Sequence[Tensor],
    ) -> None:
        matrix = linear.weight
        if matrix.order is not None:
            x, norm = self._normalized(x, norm).index_select(1, matrix.order), None
        choices = (len(x), fusion, norm is not None, 0 if linear.bias is None else linear.bias.dim())
        key = (matrix.format, matrix.rows, matrix.columns, matrix.group, choices)
        plan = self._plans.get(key) or self._plans.setdefault(
            key, plan_linear(self._launcher.card, matrix, *choices)
        )
        if not plan.normalizes:
            x = self._normalized(x, norm)
        self._launcher(
            plan.kernel,
            (plan.blocks,),
            *(x.contiguous(), len(x), matrix.data, matrix.scales, linear.bias, out),
            *((norm.weight, float(norm.eps)) if norm else (None, 0.0)),
            self._empty_mailboxes(plan.mailboxes) if plan.mailboxes else None,
            *rotary,
        )

    def many_rows(self, x: Tensor, linear: Linear[Matrix], norm: Norm | None = None) -> Tensor:
        if self.runs_in_fp8(linear.weight):
            return self.in_fp8(x, linear, norm)
        return F.linear(*self.dense_operands(x, linear.weight, norm), linear.bias)

    def gates_many_rows(self, x: Tensor, linear: Linear[Matrix]) -> bool:
        matrix, is_full = linear.weight, -len(x) % GATED_ROWS <= len(x) * self.most_padding
        is_plain = linear.bias is None and not self.runs_in_fp8(matrix)
        fits = self._launcher.card.architecture == 90 and matrix.rows % (2 * GATED_FEATURES) == 0
        return is_full and is_plain and fits and x.shape[1] % 8 == 0

    def gate_many_rows(self, x: Tensor, matrix: Matrix, norm: Norm | None, activation: Activation) -> Tensor:
        x, dense = self.dense_operands(x, matrix, norm)
        return gated(self._launcher, x.contiguous(), dense, activation)

    def many_logits(self, x: Tensor, head: Linear[Matrix], norm: Norm | None) -> Tensor:
        """A quantized head may be far larger than any layer, so it is unpacked in slices."""
        matrix = head.weight
        x, rows = self._normalized(x, norm), max(len(self._unpacked) // matrix.columns // 128, 1) * 128
        out = x.new_empty(len(x), matrix.rows, dtype=torch.float32)
        for part, logits in zip(matrix.slices(rows), out.split(rows, dim=1), strict=True):
            logits.copy_(F.linear(*self.dense_operands(x, part)))
        return out

    def in_fp8(
        self, x: Tensor, linear: Linear[Matrix], norm: Norm | None = None, gate: Activation | None = None
    ) -> Tensor:
        """`many_rows` of x after a norm or a gate, which round it to fp8 on the way."""
        matrix, source = linear.weight, Source.GATED if gate else Source.NORMALIZED if norm else Source.AS_IS
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        codes, scales = rowwise.transform_rows(
            self._launcher, x, source, weight, eps, to_fp8=True, activation=gate or "silu"
        )
        assert scales is not None
        assert matrix.scales is not None
        operands = codes, matrix.data.T, scales, matrix.scales[None]
        return torch._scaled_mm(*operands, linear.bias, out_dtype=x.dtype, use_fast_accum=True)

    def _empty_mailboxes(self, count: int) -> Tensor:
        if not self._mailboxes or len(self._mailboxes[-1]) < count:
            self._mailboxes.append(torch.zeros(count, 4, dtype=torch.float32, device=self._launcher.device))
        return self._mailboxes[-1]

    def runs_in_fp8(self, matrix: Matrix) -> bool:
        return matrix.format == Format.FP8 and self.has_fp8_cores and matrix.rows % 16 == 0

    def dense_operands(self, x: Tensor, matrix: Matrix, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
        x = self._normalized(x, norm)
        if matrix.format == Format.DENSE:
            return x, matrix.data
        # One buffer serves every matrix and every graph. It reaches its size in the warm-up.
        if len(self._unpacked) < matrix.rows * matrix.columns:
            self._unpacked = x.new_empty(matrix.rows * matrix.columns)
        dense = self._kept.get(matrix) if len(x) > GRAPH_ROWS[-1] else None  # a graph would outlive the copy
        dense = unpack(self._launcher, matrix, self._unpacked) if dense is None else dense
        return (x if matrix.order is None else x.index_select(1, matrix.order)), dense

    def keep_unpacked(self, matrices: Sequence[Matrix], room: int) -> int:
        self._kept, kept, taken = {}, {}, 0
        for matrix in matrices:
            size = matrix.rows * matrix.columns
            if matrix.format != Format.DENSE and not self.runs_in_fp8(matrix) and taken + 2 * size <= room:
                kept[matrix] = unpack(self._launcher, matrix, self._unpacked.new_empty(size))
                taken += 2 * size
        self._kept = kept
        return taken

    def _normalized(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        return rowwise.transform_rows(
            self._launcher, x.contiguous(), Source.NORMALIZED, norm.weight, norm.eps
        )[0]
