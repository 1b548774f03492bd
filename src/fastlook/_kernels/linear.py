"""Launches linear.cu and its variants, matvec.cu and unpack.cu."""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

from torch import Tensor

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Card, Kernel, Launcher
from fastlook._kernels.packing import Format, Matrix
from fastlook._kernels.rowwise import ACTIVATIONS
from fastlook._kernels.tiling import ROW_BUCKETS, Problem, choose_tiling
from fastlook._kernels.wide_tiling import WIDE_BUCKETS, choose_wide_tiling

_NARROW = 3072  # below this, tiles of 16 features are too few to keep every multiprocessor reading
_TINY = 128  # so few features are best read again for each row

GATED_ROWS, GATED_FEATURES = 256, 128  # that a cluster of linear_gated.cu takes at once
_BOX_SHARED_BYTES = 14 * 16384 + 128 + 1024


class Epilogue(IntEnum):
    STORE = 0
    ADD = 1
    GATE = 2
    ROTATE_AND_CACHE = 3
    LOGITS = 4
    MULTIPLY = 5


class Fusion(NamedTuple):
    """An epilogue, with the constants that it needs."""

    epilogue: Epilogue = Epilogue.STORE
    activation: str = "silu"
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 16


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    normalizes: bool  # False if the norm was asked for and its input does not fit in shared memory
    mailboxes: int = 0  # of 16 bytes, which must be zero, for blocks to add up their parts


def row_buckets(card: Card) -> tuple[int, ...]:
    """The most rows of each kernel that a matrix has."""
    return ROW_BUCKETS[:-2] + WIDE_BUCKETS if card.architecture == 90 else ROW_BUCKETS


def plan_linear(card: Card, matrix: Matrix, rows: int, fusion: Fusion, norm: bool, bias_dims: int) -> Plan:
    constants = {"FORMAT": matrix.format, "N": matrix.rows, "K": matrix.columns, "GROUP": matrix.group}
    constants |= {
        "EPILOGUE": fusion.epilogue,
        "ACTIVATION": ACTIVATIONS.index(fusion.activation),
        "BIAS": bias_dims,
    }
    constants |= {"HEADS": fusion.heads, "KV_HEADS": fusion.kv_heads, "HEAD_DIM": fusion.head_dim}
    buckets = row_buckets(card)
    bucket = next(bucket for bucket in buckets if rows <= bucket)
    problem = Problem(matrix.format, matrix.rows, matrix.columns, matrix.group, bucket, norm)
    if buckets != ROW_BUCKETS and bucket in WIDE_BUCKETS:
        return _plan_wide(card, problem, constants)
    is_narrow = min(matrix.rows, matrix.columns) < _NARROW if rows == 1 else matrix.rows <= _TINY
    if matrix.format == Format.DENSE and is_narrow:
        return _plan_matvec(problem, rows, constants)
    tiling = choose_tiling(problem, card)
    program = Program.of(
        "linear.cu",
        **constants,
        ROWS=problem.rows,
        WARPS_N=tiling.warps_n,
        WARPS_K=tiling.warps_k,
        STAGES=tiling.stages,
        STAGED=tiling.staged,
        SPLITS=tiling.splits,
        INTEGER=tiling.integer,
        NORM=norm and tiling.staged,
        BLOCKS_PER_SM=tiling.blocks_per_sm,
        SHARED_BYTES=tiling.shared_bytes(problem),
    )
    kernel = Kernel(
        program, "linear", 32 * tiling.warps_n * tiling.warps_k, tiling.requested_bytes(problem, card)
    )
    teams = min(card.multiprocessors // tiling.splits, problem.tiles) if tiling.resident else problem.tiles
    mailboxes = (tiling.splits > 1) * problem.tiles * 8 * problem.rows * tiling.splits * tiling.warps_k
    return Plan(kernel, teams * tiling.splits, norm and tiling.staged, mailboxes)


def _plan_wide(card: Card, problem: Problem, constants: dict[str, int]) -> Plan:
    tiling = choose_wide_tiling(problem, card)
    size = tiling.shared_bytes(problem)
    name = "linear_dense" if problem.format == Format.DENSE else "linear_wide"
    program = Program.of(
        f"{name}.cu",
        **constants,
        ROWS=problem.rows,
        WARPS_N=tiling.warps,
        WARPS_K=1,
        STAGES=tiling.stages,
        SPLITS=tiling.splits,
        SHARED_BYTES=size,
    )
    mailboxes = (tiling.splits > 1) * problem.tiles * 4 * problem.rows * tiling.splits
    kernel = Kernel(program, name, 32 * tiling.warps, size)
    return Plan(kernel, tiling.teams * tiling.splits, False, mailboxes)


def _plan_matvec(problem: Problem, rows: int, constants: dict[str, int]) -> Plan:
    pairs = 2 if problem.columns <= 4096 and problem.features >= 2048 else 1
    threads = 32 * min(-(-problem.columns // 512), 8 if problem.columns <= 16384 else 16)
    program = Program.of("matvec.cu", **constants, THREADS=threads, PAIRS=pairs, NORM=problem.norm)
    return Plan(Kernel(program, "matvec", threads), problem.tiles * 8 // pairs * rows, problem.norm)


@cache
def box_kernel(name: str, activation: str, **constants: int) -> Kernel:
    """One that is built on box_tiles.cuh."""
    constants |= {"ACTIVATION": ACTIVATIONS.index(activation), "SHARED_BYTES": _BOX_SHARED_BYTES}
    return Kernel(Program.of(f"{name}.cu", **constants), name, 288, _BOX_SHARED_BYTES)


def gated(launcher: Launcher, x: Tensor, weights: Tensor, activation: str) -> Tensor:
    """The activation of the first half of x times the weights, times the second half."""
    rows, width = len(x), len(weights) // 2
    out, clusters = x.new_empty(rows, width), -(-rows // GATED_ROWS) * width // GATED_FEATURES
    grid = (2 * min(clusters, launcher.card.multiprocessors // 2),)
    operands = launcher.tensor_map(x) + launcher.tensor_map(weights)
    launcher(box_kernel("linear_gated", activation, WIDTH=width, K=x.shape[1]), grid, rows, out, operands)
    return out


def unpack(launcher: Launcher, matrix: Matrix, space: Tensor) -> Tensor:
    """The dense matrix, with its columns in stored order, written to the start of `space`."""
    out = space[: matrix.rows * matrix.columns].view(matrix.rows, matrix.columns)
    program = Program.of("unpack.cu", FORMAT=matrix.format, K=matrix.columns, GROUP=matrix.group)
    steps = -(-matrix.columns // matrix.format.step_columns)
    pieces = matrix.rows * 8 * steps if matrix.format.has_slabs else matrix.data.nbytes // 16
    launcher(Kernel(program, "unpack", 256), (-(-pieces // 256),), matrix.data, matrix.scales, out, pieces)
    return out
