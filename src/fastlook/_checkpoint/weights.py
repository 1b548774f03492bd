"""Named tensors, handed out one at a time with their shapes checked."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fastlook._quant.weight import Quantizer, Weight


class WeightSource(ABC):
    """Where tensors come from: files, a model in memory, or a random generator."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether `name` can be read, as a tensor or as a quantized matrix."""

    @abstractmethod
    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        """Raises `LoadError` if the tensor is missing or has another shape."""

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        """The `.weight` of a linear layer, still packed if it is stored that way."""
        return self.tensor(name, shape, device, dtype)

    def pinned(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        """A tensor in host memory that `device` can read. It never passes through the device's own."""
        tensor = self.tensor(name, shape, torch.device("cpu"), dtype)
        return tensor.pin_memory() if device.type == "cuda" else tensor

    def quantize(self, matrix: Tensor, quantizer: Quantizer) -> Weight:
        """Called with each of its matrices that is quantized while the model loads."""
        return quantizer(matrix)

    def has_own_head(self) -> bool:
        """Whether a stored `lm_head` differs from the embeddings. Many tied models store a mere copy."""
        return False


@dataclass(frozen=True)
class Weights:
    """A source seen under a name prefix, for one device and dtype."""

    source: WeightSource
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return Weights(self.source, self.device, self.dtype, f"{self.prefix}{name}." if name else self.prefix)

    def find(self, *prefixes: str, holding: str) -> "Weights":
        """The first prefix that holds a tensor. Older and newer checkpoints nest their parts differently."""
        options = [self.under(prefix) for prefix in prefixes]
        return next((option for option in options if option.has(holding)), options[0])

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.source.tensor(self.prefix + name, shape, self.device, self.dtype)

    def pinned(self, name: str, *shape: int) -> Tensor:
        return self.source.pinned(self.prefix + name, shape, self.device, self.dtype)

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        return self.source.matrix(self.prefix + name, (rows, columns), self.device, self.dtype)
