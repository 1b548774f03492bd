"""GPTQ over a whole decoder. The device holds one layer, its inputs' moments and one passage at a time."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastlook._checkpoint.weights import Weights, WeightSource
from fastlook._models.decoder import Decoder
from fastlook._models.family import Family
from fastlook._models.layers.loader import Loader
from fastlook._ops.experts import Mixture
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear, Norm
from fastlook._quant.gptq import quantize_gptq
from fastlook._quant.scheme import Scheme
from fastlook._quant.weight import IntWeight, Weight
from fastlook._tools.inventory import take_inventory
from fastlook._tools.passages import Passage, run_passage


def calibrate(
    family: Family, weights: Weights, passages: Sequence[Passage], scheme: Scheme
) -> Iterator[tuple[str, IntWeight]]:
    """Each layer's matrices by name. A layer sees what the earlier, quantized layers make of the passages."""
    passages, quantized = list(passages), take_inventory(family, weights.source).quantized
    for index in range(len(family.decoder.blocks)):
        decoder, ops = _load_layer(family, weights, index, quantized)
        for passage in passages:
            run_passage(decoder, passage, index)
        orders = decoder.config.blocks[0].mixer.projections(family.decoder.hidden_size)[0].orders
        while ops.moments:
            linear, moments = ops.moments.popitem()
            assert isinstance(linear.weight, Tensor)
            whole = quantize_gptq(linear.weight, moments, scheme)
            linear.weight.copy_(whole.dequantize())
            for name, rows in ops.parts[linear].items():
                order = orders.get(name.split(".")[-2])
                stored = rows if order is None else rows.start + order.argsort()
                part = {field: getattr(whole, field)[stored] for field in ("codes", "scales", "zeros")}
                yield name, replace(whole, **part)
        ops.watching = False
        for place, passage in enumerate(passages):
            passages[place] = replace(passage, hidden=run_passage(decoder, passage, index).cpu())
        del decoder, ops


def _load_layer(
    family: Family, weights: Weights, index: int, quantized: Container[str]
) -> tuple[Decoder, "_WatchingOps"]:
    body = family.body(weights)
    source = _OneLayer(weights.source, f"{body.prefix}layers.", index, quantized)
    ops = _WatchingOps(weights.device, weights.dtype, source)
    config = replace(family.decoder, blocks=family.decoder.blocks[index : index + 1])
    return config.load_blocks(Loader(replace(body, source=source), ops, stored_packed=True)), ops


class _OneLayer(WeightSource):
    """Shows one layer as the first."""

    def __init__(self, source: WeightSource, layers: str, index: int, quantized: Container[str]) -> None:
        self._source, self._quantized = source, quantized
        self._shown, self._stored = f"{layers}0.", f"{layers}{index}."
        self.unclaimed: list[tuple[str, int]] = []  # names and row counts of the matrices just read

    def _name(self, name: str) -> str:
        return name.replace(self._shown, self._stored, 1)

    def has(self, name: str) -> bool:
        return self._source.has(self._name(name))

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._source.tensor(self._name(name), shape, device, dtype)

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        if self._name(name) in self._quantized:
            self.unclaimed.append((self._name(name), shape[0]))
        return self.tensor(name, shape, device, dtype)


class _WatchingOps(Ops):
    """Notes which stored matrices each linear layer is stacked from, and sums x xT over its inputs x."""

    def __init__(self, device: torch.device, dtype: torch.dtype, source: _OneLayer) -> None:
        super().__init__(device, dtype)
        self._source = source
        self.parts: dict[Linear, dict[str, slice]] = {}
        self.moments: dict[Linear, Tensor] = {}
        self._expert_moments: dict[Linear, Tensor] = {}  # views of their stack's
        self.watching = True

    def prepare(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        linear, start = super().prepare(weight, bias), 0
        self.parts[linear] = {}
        for name, rows in self._source.unclaimed:
            self.parts[linear][name] = slice(start, start + rows)
            start += rows
        self._source.unclaimed.clear()
        return linear

    def matmul(self, x: Tensor, linear: Linear) -> Tensor:
        if self.watching:
            self._watch(x, linear)
        return super().matmul(x, linear)

    def experts(self, x: Tensor, mixture: Mixture, norm: Norm, residual: Tensor | None) -> Tensor:
        """An expert gets few rows, so all take the whole layer's inputs for their gate and up matrices."""
        if self.watching:
            self._watch(self.rms_norm(x, norm), mixture.gate_up)
            if mixture.down not in self.moments:
                width = mixture.down.weight.shape[1]
                self.moments[mixture.down] = x.new_zeros(mixture.count, width, width, dtype=torch.float32)
                for index, moments in enumerate(self.moments[mixture.down]):
                    self._expert_moments[mixture.expert(self, index)[1]] = moments
        return super().experts(x, mixture, norm, residual)

    def _watch(self, x: Tensor, linear: Linear) -> None:
        exact = x.float()
        if self.parts[linear] and linear not in self.moments:  # a router has no parts, and stays as it is
            self.moments[linear] = exact.new_zeros((x.shape[1], x.shape[1]))
        if (moments := self.moments.get(linear, self._expert_moments.get(linear))) is not None:
            moments.addmm_(exact.T, exact)
