"""The one vision transformer. Towers differ in how they embed patches and which rows attend to which."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastlook._checkpoint.weights import Weights
from fastlook._models.family import Sliced, finish
from fastlook._models.vision.layers import Normalization, aligned, load_linear, load_norm
from fastlook._ops.reference import Ops
from fastlook._ops.types import Activation, Linear, LinearSpec, Norm

GROUP_ROWS = 8192  # enough to fill a GPU; work on more rows is done in turns, to bound its memory
_MOST_REPLAYED_ROWS = 6400  # more take far longer to run than to launch

Attend = Callable[[Tensor], Tensor]  # [rows, 3 * heads, head_dim] to [rows, width]


@dataclass(frozen=True)
class BlockNames:
    """How a checkpoint spells the layers of a block."""

    blocks: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # three layers, or one that holds them all
    output: str
    up: tuple[str, ...]  # one layer, or the gate and up layers of a gated MLP
    down: str
    head_norms: tuple[str, ...] = ()  # of queries and keys


@dataclass(frozen=True)
class TransformerConfig:
    names: BlockNames
    depth: int  # blocks to run: those past the last one whose output is used are never read
    width: int
    inner: int
    heads: int
    activation: Activation
    eps: float
    rms: bool = False
    biased: bool = True

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def gated(self) -> bool:
        return len(self.names.up) == 2

    @property
    def parameters(self) -> int:
        width, inner = self.width, aligned(self.inner)
        attention = 4 * width * (width + self.biased) + len(self.names.head_norms) * self.head_dim
        mlp = len(self.names.up) * inner * (width + self.biased) + width * (inner + self.biased)
        return self.depth * (attention + mlp + (2 if self.rms else 4) * width)

    def working_bytes(self, rows: int, itemsize: int, rotates: bool = True) -> int:
        """Covers the reference operations, whose activations and rotations keep the most temporaries."""
        group = min(rows, GROUP_ROWS)
        attention = rows * 6 * self.width * itemsize + rotates * group * 6 * self.width * 4
        mlp = group * (2 * self.width + (2 + len(self.names.up)) * aligned(self.inner)) * itemsize
        return rows * self.width * itemsize + max(attention, mlp)


@dataclass(frozen=True, eq=False)
class Block:
    config: TransformerConfig
    ops: Ops
    attention_norm: Normalization
    qkv: Linear
    output: Linear
    mlp_norm: Normalization
    up: Linear
    down: Linear
    head_norms: tuple[Norm, ...]

    def rotate(self, qkv: Tensor, table: Tensor) -> None:
        heads = self.config.heads
        if not self.head_norms:
            self.ops.rotate(qkv[:, : 2 * heads], table)
        for at, norm in enumerate(self.head_norms):
            self.ops.norm_and_rotate(qkv[:, at * heads : (at + 1) * heads], norm, table)

    def __call__(self, hidden: Tensor, attend: Attend) -> Tensor:
        """May overwrite `hidden`, [rows, width]."""
        ops, config = self.ops, self.config
        qkv = ops.matmul(self.attention_norm(hidden), self.qkv).view(len(hidden), -1, config.head_dim)
        hidden = ops.linear(attend(qkv), self.output, LinearSpec(residual=hidden))
        del qkv
        if is_dynamo_compiling() or len(hidden) <= GROUP_ROWS:  # one graph must serve every length
            return self._mlp(hidden)
        for group in hidden.tensor_split(-(-len(hidden) // GROUP_ROWS)):
            group.copy_(self._mlp(group))
        return hidden

    def _mlp(self, hidden: Tensor) -> Tensor:
        ops, config = self.ops, self.config
        if config.gated:
            inner = ops.gate(ops.matmul(self.mlp_norm(hidden), self.up), config.activation)
        else:
            inner = ops.matmul_and_activate(self.mlp_norm(hidden), self.up, config.activation)
        return ops.linear(inner, self.down, LinearSpec(residual=hidden))


def load_blocks(config: TransformerConfig, tower: Weights, ops: Ops, gain: float = 1.0) -> list[Block]:
    """With a `gain`, the blocks read and write a residual stream that is scaled by it."""
    names, width, inner = config.names, config.width, config.inner
    eps = config.eps * gain**2

    def block(scope: Weights) -> Block:
        linear = partial(load_linear, scope, ops, biased=config.biased)
        return Block(
            config=config,
            ops=ops,
            attention_norm=load_norm(scope, ops, names.norms[0], width, eps, config.rms),
            qkv=linear(names.qkv, (3 * width // len(names.qkv), width)),
            output=linear([names.output], (width, width), gain=gain),
            mlp_norm=load_norm(scope, ops, names.norms[1], width, eps, config.rms),
            up=linear(names.up, (inner, width), padded=(aligned(inner), width)),
            down=linear([names.down], (width, inner), padded=(width, aligned(inner)), gain=gain),
            head_norms=tuple(
                Norm(scope.tensor(f"{name}.weight", config.head_dim), config.eps) for name in names.head_norms
            ),
        )

    return [block(tower.under(f"{names.blocks}.{index}")) for index in range(config.depth)]


def replay_if_usual(
    ops: Ops,
    encode: Callable[[Tensor, Tensor, list[int]], Sliced[Tensor]],
    hidden: Tensor,
    table: Tensor,
    sizes: list[int],
) -> Sliced[Tensor]:
    """For a tower that sees pictures of any size. `sizes` are the rows of each, and `table` rotates them."""
    key = "tower", *sizes
    if ops.graphs is None or len(hidden) > _MOST_REPLAYED_ROWS or not ops.graphs.is_usual(key):
        return (yield from encode(hidden, table, sizes))
    yield len(hidden)
    return ops.graphs.run(key, lambda x, y: finish(encode(x, y, sizes)), (hidden, table))


def attend_tiles(ops: Ops, tiles: int, qkv: Tensor) -> Tensor:
    """Attention within each of `tiles` equal runs of rows."""
    return ops.attend_patches(*qkv.unflatten(0, (tiles, -1)).chunk(3, dim=2)).reshape(len(qkv), -1)
