"""Chooses how linear_wide.cu and linear_dense.cu divide a product."""

from typing import NamedTuple

from fastlook._kernels.launcher import Card
from fastlook._kernels.packing import Format
from fastlook._kernels.tiling import Problem

WIDE_BUCKETS = (16, 32, 64, 128)
_RESERVED_PER_BLOCK = 1024
_MOST_SPLITS = 8
_DENSE_STAGES = 4


class WideTiling(NamedTuple):
    warps: int  # each takes one tile a round
    splits: int  # the blocks of a team, which share its tiles' columns
    teams: int
    stages: int = 1

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `Shared` in either kernel, and room to align it."""
        if problem.format == Format.DENSE:
            return self.stages * (16 * self.warps + problem.rows) * (2048 // self.warps) + 1024
        x_bytes = problem.rows * 2 * problem.format.step_columns
        return (self.stages + 1) * x_bytes + self.stages * self.warps * problem.stage_bytes + 1024


def choose_wide_tiling(problem: Problem, card: Card) -> WideTiling:
    def cost(tiling: WideTiling) -> float:
        rounds = -(-problem.tiles // (tiling.teams * tiling.warps))
        steps = rounds * -(-problem.steps // tiling.splits)
        return steps * (tiling.warps + 2) + (tiling.splits > 1) * tiling.warps * problem.rows / 64

    is_dense = problem.format == Format.DENSE
    sizes = (4 if problem.rows <= 64 else 8,) if is_dense else (4, 8, 12, 16)
    best = min((_divide(problem, card.multiprocessors, warps) for warps in sizes), key=cost)
    options = (best._replace(stages=stages) for stages in range(_DENSE_STAGES if is_dense else 3, 0, -1))
    return next(o for o in options if o.shared_bytes(problem) <= card.shared_bytes - _RESERVED_PER_BLOCK)


def _divide(problem: Problem, blocks: int, warps: int) -> WideTiling:
    """A team's blocks wait for one another, so all must run at once."""
    shares = -(-problem.tiles // warps)
    rounds = -(-shares // blocks)
    part_steps = -(-problem.steps // min(max(blocks // shares, 1), _MOST_SPLITS))
    return WideTiling(warps, -(-problem.steps // part_steps), -(-shares // rounds))
