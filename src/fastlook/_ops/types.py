"""What the operations take: weights, and the description of one forward pass."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple

from torch import Tensor
from typing_extensions import TypeVar

PAGE_SIZE = 16
NO_DRAFT = -2  # not -1, which a sampler gives for logits that are not finite
# The rows of `Batch.fields`. Each cache group has its own row of slots. A row of adapters may follow.
TOKENS, POSITIONS, LENGTHS, CACHED, TABLES, AHEAD, SLOTS = 0, slice(1, 4), 4, 5, 6, 7, 8
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]
# The heads that a projection yields. In "qgkv" a gate follows each query, in "qk" the values are the keys
# before their norm and rotation, and "q" is for a layer that reads another's cache.
Layout = Literal["qkv", "qgkv", "qk", "q"]
# Whether a picture's rows see one another: within the window, or even beyond it.
TwoWay = Literal["within", "beyond"] | None
Filter = Literal["bilinear", "bicubic", "lanczos"]
W = TypeVar("W", default=Any)


class LowRank(NamedTuple):
    """What unmerged adapters add to a linear. Each stored layer that it fuses has its own pair of factors."""

    downs: Tensor  # [adapters, parts * rank, columns]; smaller ranks are padded with zeros
    ups: Tensor  # [adapters, features, rank]
    parts: tuple[int, ...]  # the features of each


@dataclass(frozen=True, eq=False)
class Linear(Generic[W]):
    """Made by `Ops.prepare`, which may repack the weight for its own kernels."""

    weight: W
    bias: Tensor | None = None
    low_rank: LowRank | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts if isinstance(part, Tensor))

    @property
    def layout(self) -> Hashable:
        """Equal for two linears that the same kernel serves."""
        parts = *self._parts, self.bias, *(self.low_rank or ())
        return tuple((p.shape, p.dtype) if isinstance(p, Tensor) else p for p in parts)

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

    qkv: Linear
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    window: int | None = None  # keys that a query sees, itself included
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    group: int = 0  # which of a batch's page tables it uses
    v_norm: Norm | None = None
    layout: Layout = "qkv"
    two_way: TwoWay = None


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """One layer's gated delta net, between its projections. Each head has a state S [values, keys].

    A token's query, key and value pass a causal convolution. Then S decays, gains the outer product of the
    key and an update, beta * (value - S key), and answers with S query, which is normed and gated.

    A page of its cache holds the state after the page's last token, and a log of the page's tokens from
    which the state after any of them is rebuilt. So it rolls back by a length, as keys and values do.
    """

    key_heads: int
    heads: int
    head_dim: int
    parameters: Tensor  # float32: each channel's four taps, the norm's weight, the decays' rates and biases
    eps: float
    group: int = 0

    @staticmethod
    def layout(key_heads: int, heads: int, dim: int) -> tuple[int, list[int]]:
        """The floats of a page's state, and of a token's inputs, keys, updates, decays and padding."""
        return heads * dim * dim, [
            (2 * key_heads + heads) * dim,
            key_heads * dim,
            heads * dim,
            heads,
            -heads % 4,
        ]


class Rotation(NamedTuple):
    """Norms and turns the queries and keys of a QKV projection, and caches its keys and values."""

    attention: Attention
    table: Tensor  # float32 [rows, pairs, 2]; a head's features past 2 * pairs stay as they are
    cache: Tensor  # [pages, 2, kv_heads, PAGE_SIZE, head_dim]
    slots: Tensor


class PostNorm(NamedTuple):
    """How a result joins the residual stream: (residual + norm(result)) * scale."""

    norm: Norm
    scale: Tensor | None = None  # of one element
    branches: tuple[Norm, ...] = ()  # if there are two results, each is normed, and then they are added up


class LinearSpec(NamedTuple):
    """What is fused with a matmul: a norm before it, and at most one of the other steps after it."""

    norm: Norm | None = None
    gate: Activation | None = None  # the first half of the result, activated, multiplies the second
    factor: Tensor | None = None  # stands for that second half, and may be overwritten
    residual: Tensor | None = None  # is added, and may be overwritten
    rotation: Rotation | None = None  # the result is then [rows, heads + 2 * kv_heads, head_dim]
    logits: bool = False  # the result is float32


class Run(NamedTuple):
    """Consecutive rows of a batch that belong to one sequence."""

    first_row: int
    rows: int
    cached: int  # the sequence's tokens before these
    table: int  # its row of the page tables
    two_way: int = 0  # the rows of its largest picture, if they see one another

    def is_long(self, short_run: int) -> bool:
        return self.rows > short_run or self.two_way > 0


class Batch:
    """One forward pass: each sequence adds some tokens after its cached ones. Tensors are int32.

    Rows of short runs come first, and attention finds their keys from tensor contents alone, so a batch
    with no long run can be replayed from a graph. Padding rows have length 0 and write to page 0.
    """

    def __init__(
        self, fields: Tensor, page_tables: Tensor, long_runs: tuple[Run, ...] = (), one_run: bool = False
    ) -> None:
        self.fields = fields  # [SLOTS + groups, rows], and one more if any row has an adapter
        self.page_tables = page_tables  # [groups, sequences, pages]
        self.long_runs = long_runs
        self.one_run = one_run  # true only if the short rows, padding aside, are one run
        self.short_rows = long_runs[0].first_row if long_runs else fields.shape[1]
        self.positions = fields[POSITIONS]  # [3, rows], rotary
        self.lengths = fields[LENGTHS]  # keys that the row sees, its own included
        self.cached = fields[CACHED]  # how many of those were written by earlier steps
        self.tables = fields[TABLES]  # the row's sequence, as a row of the page tables
        self.ahead = fields[AHEAD]  # later keys that it sees too, in a two-way layer
        last, groups = fields[SLOTS:].unbind(), len(page_tables)
        self.slots = last[:groups]  # by group, where the row's key goes: page * PAGE_SIZE + offset
        self.adapters = last[groups] if len(last) > groups else None  # counted from 1; 0 is none
        self.pages = page_tables.unbind()

    def select(self, rows: Tensor) -> "Batch":
        return Batch(self.fields.index_select(1, rows), self.page_tables).as_lone_rows()

    def as_lone_rows(self) -> "Batch":
        """Makes each row a run of its own, in place. All that is before it must be cached by now."""
        self.cached.copy_(self.lengths - 1)
        return self
