"""Chooses how linear.cu divides a product. It goes by rule, since tuning would slow every start.

With PDL a kernel starts while the one before it runs. If two blocks of one kernel then land on the same
multiprocessor, they share its bandwidth and finish late. So a large product asks for more than half of the
shared memory, and a small one for more than a third: one of each fits, and little else does.
"""

from typing import NamedTuple

from fastlook._kernels.launcher import Card
from fastlook._kernels.packing import Format

ROW_BUCKETS = (1, 4, 5, 8, 16, 32)  # five rows are a token and the default number of drafts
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

    @property
    def stage_bytes(self) -> int:
        """One step of a tile."""
        step = self.format.step_columns
        return 2048 + self.format.has_slabs * 64 * step // (self.group or step)


class Tiling(NamedTuple):
    warps_n: int
    warps_k: int
    stages: int
    staged: bool
    integer: bool
    blocks_per_sm: int  # bounds its registers, so that the next kernel fits beside it
    share: float  # of the shared memory, asked for even if it is not needed
    splits: int = 1  # the blocks that share a tile's columns
    resident: bool = True  # one block a multiprocessor takes tiles in turn; otherwise each tile has a block

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `Shared` in linear.cu."""
        step = problem.format.step_columns
        groups = step // (problem.group or step)
        warp = self.stages * problem.stage_bytes + 64 * (problem.rows if self.splits == 1 else 1)
        row = -(-problem.steps // self.splits) * (2 * step + self.integer * 8 * groups) + 64 + 128
        return self.warps_n * self.warps_k * warp + self.staged * problem.rows * row + 16

    def requested_bytes(self, problem: Problem, card: Card) -> int:
        return max(self.shared_bytes(problem), round(self.share * card.shared_bytes))


def choose_tiling(problem: Problem, card: Card) -> Tiling:
    """The numbers are the best of a search on an H100, over whole layers of a 7B model."""
    is_dense = problem.format == Format.DENSE
    integer = problem.format.is_integer and card.architecture >= 80
    shares = problem.rows <= (5 if integer else 1) and card.shared_bytes > 128 * 1024
    if shares and is_dense and problem.columns <= min(8192, 2 * problem.features):
        # A 16-bit tile dwarfs x, so the hardware may deal tiles out, which evens the load.
        return Tiling(1, 8, 4, staged=True, integer=False, blocks_per_sm=4, share=0, resident=False)
    is_small = shares and not is_dense and not problem.norm  # products with and without a norm alternate
    room = (0.495 if is_small else 0.56 if shares else 1.0) * card.shared_bytes - _RESERVED_PER_BLOCK
    warps = _warps(problem, card, integer and shares)
    base = Tiling(*warps, 0, False, False, 2 if shares else 1, 1 / 3 if is_small else 1 / 2)

    layouts = [base]
    if problem.rows <= (8 if problem.norm else 5 if integer else 1):
        layouts.insert(0, base._replace(staged=True, integer=integer))
    if integer and problem.rows > 1 and problem.columns >= 8192 and not problem.norm:
        # Whole rows of x would not fit in shared memory.
        splits = min(8, card.multiprocessors)
        layouts.insert(0, base._replace(warps_n=8, warps_k=1, staged=True, integer=True, splits=splits))
    options = (
        layout._replace(stages=stages)
        for layout in layouts
        for stages in range(6 if shares and layout.warps_n == 1 else 4, 1 if layout.staged else 0, -1)
    )
    return next(option for option in options if option.shared_bytes(problem) <= room)


def _warps(problem: Problem, card: Card, is_lean: bool) -> tuple[int, int]:
    """How many tiles a block takes at once, and how many warps share each.

    A lean product needs so few registers that sixteen warps leave room for the next kernel.
    """
    warps_k = max(min(8, problem.steps), -(-problem.rows // 4))
    tiles_each = -(-problem.tiles // card.multiprocessors)
    if tiles_each == 1 or card.shared_bytes < 96 * 1024:
        return 1, warps_k
    if is_lean and problem.format == Format.NF4 and problem.rows == 1:
        return 2, warps_k  # looking codes up keeps sixteen warps busy
    if is_lean and not problem.norm and (problem.rows > 1 or problem.steps <= 16):
        return 2, min(4, warps_k)
    fills_sixteen = is_lean and problem.steps % 16 == 0
    if problem.rows > 1:
        # Sixteen warps stage x sooner, which matters to a short product. Eight have deeper rings.
        return (1, 16) if fills_sixteen and tiles_each <= 3 else (1 if is_lean else 2, warps_k)
    if fills_sixteen and problem.norm and tiles_each > 3:
        return 1, 16
    if problem.format != Format.DENSE and tiles_each == 3:
        return 3, min(4, warps_k)
    if problem.format != Format.DENSE and tiles_each == 2 and problem.steps > 32:
        return (1, 16) if is_lean and problem.format == Format.INT4 else (2, warps_k)
    return 1, warps_k
