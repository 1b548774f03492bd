"""A model's own tensors as a weight source, laid out so that it and fastlook can both use them."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastlook._checkpoint.weights import WeightSource
from fastlook._dropin.hqq import is_hqq
from fastlook._errors import LoadError
from fastlook._quant.concat import are_adjacent

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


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


def _fused_layers(model: nn.Module) -> Iterator[list[nn.Linear]]:
    for module in model.modules():
        for names in _FUSED:
            layers = [layer for name in names if type(layer := getattr(module, name, None)) is nn.Linear]
            if len(layers) > 1:  # where keys serve as values, there is no v_proj
                yield layers


def fuse_in_place(model: nn.Module) -> None:
    """Makes parameters views of one tensor. Values stay as they are, and one group at most is held twice."""
    for layers in _fused_layers(model):
        weights = [layer.weight.data for layer in layers]
        if len({(w.dtype, w.shape[1]) for w in weights}) > 1 or are_adjacent(weights):
            continue
        with torch.inference_mode(weights[0].is_inference()):  # what could be trained still can
            views = torch.cat(weights).split([len(weight) for weight in weights])
            for layer, view in zip(layers, views, strict=True):
                layer.weight.data = view
