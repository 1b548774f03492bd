"""Lays the matrices that fastlook multiplies as one next to each other, so that both can use them."""

from collections.abc import Iterator

import torch
from torch import nn

from fastlook._quant.concat import are_adjacent

_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def _fused_layers(model: nn.Module) -> Iterator[list[nn.Linear]]:
    for module in model.modules():
        for names in _FUSED:
            layers = [layer for name in names if type(layer := getattr(module, name, None)) is nn.Linear]
            if len(layers) == len(names):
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
