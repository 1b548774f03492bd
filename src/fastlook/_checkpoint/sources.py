"""Weight sources over stored tensors, and over other sources."""

from abc import abstractmethod
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError
from fastlook._quant.weight import Weight

_STAGING_BYTES = 64 * 2**20


class StoredSource(WeightSource):
    """A source that can list its tensors. `used` holds the names that have been read."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.used: set[str] = set()

    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def _view(self, name: str) -> Tensor: ...

    def has(self, name: str) -> bool:
        return name in self.names()

    def stored(self, name: str) -> Tensor:
        """The tensor in its stored shape and dtype, with no copy made. It must not be written to."""
        if not self.has(name):
            raise LoadError(
                f"{self.label} has no tensor {name!r}. "
                "The checkpoint is incomplete, or its config.json belongs to another model."
            )
        self.used.add(name)
        return self._view(name)

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        stored = self.stored(name)
        if tuple(stored.shape) != tuple(shape):
            raise LoadError(
                f"Tensor {name!r} of {self.label} has shape {list(stored.shape)}, but the config asks for "
                f"{list(shape)}. Check that the weights and config.json belong to the same model."
            )
        return _copy_to(stored, torch.device(device), dtype)

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        stored = self.stored(name)
        if not stored.is_floating_point() or stored.element_size() == 1:
            raise LoadError(
                f"Tensor {name!r} of {self.label} is {stored.dtype}, but config.json does not say how it "
                "was quantized. Load the unquantized model, and pass `quantize`."
            )
        return self.tensor(name, shape, device, dtype)

    def has_own_head(self) -> bool:
        head, embeddings = (
            min((name for name in self.names() if f".{name}".endswith(ending)), key=len, default=None)
            for ending in (".lm_head.weight", ".embed_tokens.weight")
        )
        return bool(head and embeddings and not torch.equal(self._view(head), self._view(embeddings)))


class TensorSource(StoredSource):
    """Tensors in memory."""

    def __init__(self, tensors: Mapping[str, Tensor], label: str = "the model") -> None:
        super().__init__(label)
        self._tensors = tensors

    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def _view(self, name: str) -> Tensor:
        return self._tensors[name].detach()


class RoutedSource(WeightSource):
    """Parts of other sources under new names. `routes` maps a new prefix to a source and its own prefix."""

    def __init__(self, routes: Mapping[str, tuple[WeightSource, str]]) -> None:
        self.routes = routes

    def _route(self, name: str) -> tuple[WeightSource, str] | None:
        for prefix, (source, stored_prefix) in self.routes.items():
            if name.startswith(prefix):
                return source, stored_prefix + name.removeprefix(prefix)
        return None

    def _require(self, name: str) -> tuple[WeightSource, str]:
        route = self._route(name)
        if route is None:
            raise LoadError(f"No part of this model holds the tensor {name!r}.")
        return route

    def has(self, name: str) -> bool:
        route = self._route(name)
        return route is not None and route[0].has(route[1])

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        source, stored_name = self._require(name)
        return source.tensor(stored_name, shape, device, dtype)

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        source, stored_name = self._require(name)
        return source.matrix(stored_name, shape, device, dtype)

    def has_own_head(self) -> bool:
        return self._require("language_model.")[0].has_own_head()


def _copy_to(stored: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Always a copy: a view of a mapped file would crash the process if the file were overwritten."""
    if device.type != "cuda" or stored.device.type != "cpu":
        return stored.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    # The driver copies pageable memory on one thread. Through pinned pieces, all cores read the
    # file while the piece before crosses the bus. torch reuses a piece once its copy is done.
    result = torch.empty(stored.shape, dtype=stored.dtype, device=device)
    step = _STAGING_BYTES // stored.element_size()
    for piece, target in zip(stored.reshape(-1).split(step), result.view(-1).split(step), strict=True):
        staging = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True)
        target.copy_(staging.copy_(piece), non_blocking=True)
    return result.to(dtype)
