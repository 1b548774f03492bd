"""LoRA updates, merged into each tensor as it is read."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fastlook._checkpoint.sources import TensorSource
from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError
from fastlook._quant.weight import Weight


@dataclass
class Update:
    """What an adapter does to one tensor: replace it, add `scale * up @ down`, then set its rows' lengths."""

    replacement: Tensor | None = None
    down: Tensor | None = None  # [rank, columns]
    up: Tensor | None = None  # [rows, rank]
    scale: float = 1.0
    lengths: Tensor | None = None  # [rows]; DoRA only


class MergedSource(WeightSource):
    """`aliases` gives the base tensor behind a name that the base lacks: a head that was tied."""

    def __init__(
        self, base: WeightSource, updates: Mapping[str, Update], aliases: Mapping[str, str], label: str
    ) -> None:
        self._base = base
        self._updates = updates
        self._aliases = aliases
        self._label = label

    def has(self, name: str) -> bool:
        return name in self._aliases or self._base.has(name)

    def has_own_head(self) -> bool:
        return self._base.has_own_head()

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        if name in self._updates:
            return self.tensor(name, shape, device, dtype)
        return self._base.matrix(self._aliases.get(name, name), shape, device, dtype)

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        update = self._updates.get(name)
        if update is None:
            return self._base.tensor(self._aliases.get(name, name), shape, device, dtype)
        # Summed in float32 and rounded once: an update is often smaller than a 16-bit weight's last digit.
        if update.replacement is None:
            weight = self._base.tensor(self._aliases.get(name, name), shape, device, torch.float32)
        else:
            saved = TensorSource({name: update.replacement}, self._label)
            weight = saved.tensor(name, shape, device, torch.float32)
        if update.up is None or update.down is None:
            return weight.to(dtype)
        up, down = update.up.to(weight), update.down.to(weight)
        weight = weight.reshape(shape[0], -1)
        lengths_fit = update.lengths is None or update.lengths.numel() == len(weight)
        if (len(up), down.shape[1]) != weight.shape or not lengths_fit:
            raise LoadError(
                f"{self._label} updates {name!r} as a {[len(up), down.shape[1]]} matrix, but it has shape "
                f"{list(shape)}. The adapter was trained on another model."
            )
        weight = weight.addmm(up, down, alpha=update.scale)
        if update.lengths is not None:
            weight *= update.lengths.to(weight).reshape(-1, 1) / weight.norm(dim=1, keepdim=True)
        return weight.reshape(shape).to(dtype)
