"""A model's own tensors as a weight source."""

import torch
from torch import Tensor, nn

from fastlook._checkpoint.weights import WeightSource
from fastlook._dropin.hqq import is_hqq
from fastlook._errors import LoadError


class ModuleSource(WeightSource):
    """Hands out the parameters themselves. Only one of another dtype, or not contiguous, is copied."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def _find(self, name: str) -> tuple[nn.Module | None, str]:
        path, _, attribute = name.rpartition(".")
        try:
            return self._model.get_submodule(path), attribute
        except AttributeError:
            return None, attribute

    def has(self, name: str) -> bool:
        module, attribute = self._find(name)
        return (is_hqq(module) and attribute == "weight") or getattr(module, attribute, None) is not None

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        module, attribute = self._find(name)
        if is_hqq(module) and attribute == "weight":
            found = module.dequantize()  # type: ignore[operator, union-attr]
        else:
            found = getattr(module, attribute, None)
        if not isinstance(found, Tensor) or found.shape != shape:
            raise LoadError(
                f"This model has no tensor {name!r} of shape {list(shape)}, which its config asks for. "
                "Pass the whole model, with its language-model head, as transformers built it."
            )
        return found.detach().to(device, dtype).contiguous()
