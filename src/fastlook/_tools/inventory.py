"""Which tensors a model reads and which of them it quantizes, learnt by loading it with no data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastlook._checkpoint.weights import Weights, WeightSource
from fastlook._models.drafts.mtp import MultiTokenHead
from fastlook._models.family import Family
from fastlook._models.layers.loader import Loader
from fastlook._ops.reference import Ops


@dataclass(frozen=True)
class Inventory:
    plain: dict[str, tuple[int, ...]] = field(default_factory=dict)  # shapes by name
    quantized: dict[str, tuple[int, ...]] = field(default_factory=dict)


def take_inventory(family: Family, source: WeightSource, head: MultiTokenHead | None = None) -> Inventory:
    """Follows the loader, so a saved model quantizes just what `load(quantize=...)` would."""
    inventory = Inventory()
    shapes = _ShapesOnly(source, inventory.plain)

    def mark(matrix: Tensor) -> Tensor:
        name = shapes.names[matrix]
        inventory.quantized[name] = inventory.plain.pop(name)
        return matrix

    weights = Weights(shapes, torch.device("meta"), torch.float32)
    ops = Ops(weights.device, weights.dtype)
    family.load_decoders(Loader(weights, ops, mark))
    family.load_encoder(weights, ops)
    if head:  # it is kept as it is, and quantized when it is asked for
        head.load_own(Loader(weights, ops))
    return inventory


class _ShapesOnly(WeightSource):
    def __init__(self, source: WeightSource, shapes: dict[str, tuple[int, ...]]) -> None:
        self._source, self._shapes = source, shapes
        self.names: dict[Tensor, str] = {}

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        # Asking the real source finds a missing or misshapen tensor now, and not an hour into calibration.
        empty = self._source.tensor(name, shape, device, dtype)
        self._shapes[name], self.names[empty] = shape, name
        return empty
