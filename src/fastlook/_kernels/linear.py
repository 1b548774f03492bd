"""Launches linear.cu and unpack.cu."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Kernel, Launcher
from fastlook._kernels.packing import Format, Matrix
from fastlook._kernels.tiling import Problem, Tiling, choose_tiling, row_bucket


class Epilogue(IntEnum):
    STORE = 0
    ADD = 1
    GATE = 2
    ROTATE_AND_CACHE = 3
    LOGITS = 4


class Heads(NamedTuple):
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 16


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    normalizes: bool  # False if the norm was asked for and its input does not fit in shared memory


def make_plan(problem: Problem, tiling: Tiling, epilogue: Epilogue, biased: bool, heads: Heads) -> Plan:
    normalizes, shared_bytes = problem.norm and tiling.staged, tiling.shared_bytes(problem)
    program = Program.of(
        "linear.cu",
        FORMAT=problem.format,
        N=problem.features,
        K=problem.columns,
        GROUP=problem.group,
        ROWS=problem.rows,
        WARPS_N=tiling.warps_n,
        WARPS_K=tiling.warps_k,
        STAGES=tiling.stages,
        PREFETCH=tiling.prefetch,
        STAGED=tiling.staged,
        BLOCKS_PER_SM=tiling.blocks_per_sm,
        SHARED_BYTES=shared_bytes,
        NORM=normalizes,
        BIAS=biased,
        EPILOGUE=epilogue,
        HEADS=heads.heads,
        KV_HEADS=heads.kv_heads,
        HEAD_DIM=heads.head_dim,
    )
    kernel = Kernel(program, "linear", 32 * tiling.warps_n * tiling.warps_k, shared_bytes)
    return Plan(kernel, tiling.blocks, normalizes)


def plan_product(
    launcher: Launcher, matrix: Matrix, rows: int, epilogue: Epilogue, norm: bool, biased: bool, heads: Heads
) -> Plan:
    problem = Problem(matrix.format, matrix.rows, matrix.columns, matrix.group, row_bucket(rows), norm)
    return make_plan(problem, choose_tiling(problem, launcher.card), epilogue, biased, heads)


def unpack(launcher: Launcher, matrix: Matrix) -> Tensor:
    """The dense matrix, with its columns in stored order."""
    if matrix.format == Format.DENSE:
        return matrix.data
    out = torch.empty(matrix.rows, matrix.columns, dtype=launcher.dtype, device=launcher.device)
    program = Program.of("unpack.cu", FORMAT=matrix.format, K=matrix.columns, GROUP=matrix.group)
    pieces = matrix.data.nbytes // 16
    launcher(Kernel(program, "unpack", 256), (-(-pieces // 256),), matrix.data, matrix.scales, out, pieces)
    return out
