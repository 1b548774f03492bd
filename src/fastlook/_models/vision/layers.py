"""The small layers of towers and projectors, and how they are read."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fastlook._checkpoint.weights import Weights
from fastlook._errors import LoadError
from fastlook._ops.reference import Ops
from fastlook._ops.types import Activation, Linear, Norm
from fastlook._quant.concat import stack_dense

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise LoadError(
            f"This model uses the activation {name!r}, which is not supported. "
            f"fastlook runs: {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def aligned(width: int) -> int:
    """Tensor cores need rows of a multiple of 16 bytes."""
    return -(-width // 8) * 8


def pad_to(values: Tensor, *shape: int) -> Tensor:
    if values.shape == shape:
        return values
    extra = [wanted - held for wanted, held in zip(shape, values.shape, strict=True)]
    return F.pad(values, [side for count in reversed(extra) for side in (0, count)])


def load_dense(scope: Weights, name: str, rows: int, columns: int) -> Tensor:
    stored = scope.matrix(f"{name}.weight", rows, columns)
    return stored if isinstance(stored, Tensor) else stored.dequantize().to(scope.dtype)


def load_linear(
    scope: Weights,
    ops: Ops,
    names: Sequence[str],
    shape: tuple[int, int],
    *,
    padded: tuple[int, int] | None = None,
    biased: bool = True,
    gain: float = 1.0,
) -> Linear:
    """Stacks the named layers, each stored as `shape` and filled with zeros up to `padded`."""
    rows, columns = padded or shape

    def stack(parts: list[Tensor]) -> Tensor:
        whole = stack_dense(parts)
        return whole if gain == 1.0 else whole * gain

    weight = stack([pad_to(load_dense(scope, name, *shape), rows, columns) for name in names])
    if not biased:
        return ops.prepare(weight)
    return ops.prepare(
        weight, stack([pad_to(scope.tensor(f"{name}.bias", shape[0]), rows) for name in names])
    )


@dataclass(frozen=True, eq=False)
class Normalization:
    """A layer norm, or an RMS norm if it has no bias."""

    ops: Ops
    norm: Norm
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return self.ops.rms_norm(x, self.norm)
        return self.ops.layer_norm(x, self.norm, self.bias)


def load_norm(
    scope: Weights, ops: Ops, name: str, width: int, eps: float, rms: bool = False
) -> Normalization:
    norm = Norm(scope.tensor(f"{name}.weight", width), eps)
    return Normalization(ops, norm, None if rms else scope.tensor(f"{name}.bias", width))


@dataclass(frozen=True, eq=False)
class Projector:
    """Two linear layers around an activation."""

    ops: Ops
    first: Linear
    activation: Activation
    second: Linear

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.ops
        return ops.matmul(ops.activate(ops.matmul(x, self.first), self.activation), self.second)
