"""Chooses how linear.cu divides a product. It goes by rule, since tuning would slow every start."""

from typing import NamedTuple

from fastlook._kernels.launcher import Card
from fastlook._kernels.packing import Format

ROW_BUCKETS = (1, 4, 8, 16, 32)
_RESERVED_PER_BLOCK = 1024


class Problem(NamedTuple):
    format: Format
    features: int
    columns: int
    group: int
    rows: int
    norm: bool

    @property
    def steps(self) -> int:
        return -(-self.columns // self.format.step_columns)

    @property
    def tiles(self) -> int:
        return -(-self.features // 16)


class Tiling(NamedTuple):
    warps_n: int
    warps_k: int
    stages: int
    staged: bool
    blocks: int
    blocks_per_sm: int = 2  # bounds registers, so that the next kernel fits beside this one
    prefetch: int = 0

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `Shared` in linear.cu."""
        step = problem.format.step_columns
        has_zeros = problem.format in (Format.INT8, Format.INT4)
        stage = 2048 + has_zeros * 64 * (step // (problem.group or step))
        x = problem.rows * (2 * problem.steps * step + 64 + 128)
        return self.warps_n * self.warps_k * (self.stages * stage + 64 * problem.rows) + self.staged * x


def row_bucket(rows: int) -> int:
    return next(bucket for bucket in ROW_BUCKETS if rows <= bucket)


def even_blocks(problem: Problem, warps_n: int, most: int) -> int:
    """The fewest blocks that finish in as few rounds as `most` would."""
    groups = -(-problem.tiles // warps_n)
    return -(-groups // -(-groups // most))


def choose_tiling(problem: Problem, card: Card) -> Tiling:
    room = card.shared_bytes // (2 if card.shared_bytes > 128 * 1024 else 1) - _RESERVED_PER_BLOCK
    warps_k = max(min(8, problem.steps), -(-problem.rows // 4))
    warps_n = 2 if problem.tiles > card.multiprocessors and problem.rows <= 8 else 1
    blocks = even_blocks(problem, warps_n, card.multiprocessors * (1 if problem.rows <= 8 else 2))
    options = (
        Tiling(warps_n, warps_k, stages, staged, blocks)
        for staged, depths in ((True, (4, 3, 2)), (False, (4, 3, 2, 1)))
        for stages in depths
    )
    return next(option for option in options if option.shared_bytes(problem) <= room)
