"""What the operations take: weights, and the description of one forward pass."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple

from torch import Tensor
from typing_extensions import TypeVar

PAGE_SIZE = 16
NO_GUESS = -2  # not -1, which a sampler gives for logits that are not finite
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]
Filter = Literal["bilinear", "bicubic", "lanczos"]
W = TypeVar("W", default=Any)


@dataclass(frozen=True, eq=False)
class Linear(Generic[W]):
    """Made by `Ops.prepare`, which may repack the weight for its own kernels."""

    weight: W
    bias: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts if isinstance(part, Tensor))

    @property
    def layout(self) -> Hashable:
        """Equal for two linears that the same kernel serves."""
        return tuple((p.shape, p.dtype) if isinstance(p, Tensor) else p for p in (*self._parts, self.bias))

    @property
    def _parts(self) -> list[object]:
        return [self.weight] if isinstance(self.weight, Tensor) else list(vars(self.weight).values())


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention, up to its output projection."""

    norm: Norm
    qkv: Linear
    q_norm: Norm | None
    k_norm: Norm | None
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None


class Run(NamedTuple):
    """Consecutive rows of a step that belong to one sequence."""

    first_row: int
    rows: int
    cached: int  # the sequence's tokens before these
    table: int  # its row of the page table


class Step(NamedTuple):
    """One forward pass: each sequence adds some tokens after its cached ones. Tensors are int32.

    Rows of short runs come first, and attention finds their keys from tensor contents alone, so a step
    with no long run can be replayed from a graph. Padding rows have length 0 and write to page 0.
    """

    positions: Tensor  # [3, rows] rotary positions
    slots: Tensor  # [rows] where the row's key goes: page * PAGE_SIZE + offset
    lengths: Tensor  # [rows] keys that the row sees, its own included
    cached: Tensor  # [rows] how many of those were written by earlier steps
    tables: Tensor  # [rows] the row's sequence, as a row of `page_table`
    page_table: Tensor  # [sequences, pages]
    long_runs: tuple[Run, ...]
    one_run: bool = False  # true only if the short rows, padding aside, are one run; a kernel can use that

    @property
    def short_rows(self) -> int:
        return self.long_runs[0].first_row if self.long_runs else self.slots.shape[0]
