"""A mixture of experts, run one expert at a time. The host reads the routing, so no graph can hold it."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastlook._ops.types import Activation, Linear, LinearSpec, Norm
from fastlook._quant.weight import Weight, by_row

if TYPE_CHECKING:
    from fastlook._ops.reference import Ops


@dataclass(frozen=True, eq=False)
class Mixture:
    """One layer's experts. Their matrices lie one under another."""

    count: int
    top: int  # how many of them a row uses
    renormalize: bool  # whether the weights of those add up to 1
    activation: Activation
    router: Linear  # never quantized: a row for each expert, the shared one's gate, then zeros
    gate_up: Linear  # [count * 2 * width, hidden]
    down: Linear  # [count * hidden, width]
    shared: tuple[Linear, ...] = ()  # gate_up and down of the expert that every row uses
    router_gains: Tensor | None = None  # the router's own weights for the norm
    scales: Tensor | None = None  # float32, of each expert's result
    views: dict[int, tuple[Linear, ...]] = field(default_factory=dict)  # of the experts met so far

    def expert(self, ops: "Ops", index: int) -> tuple[Linear, ...]:
        """Its gate_up and down, which share the stacks' memory."""
        if index not in self.views:
            stacks = self.gate_up.weight, self.down.weight
            self.views[index] = tuple(ops.prepare(_view(stack, index, self.count)) for stack in stacks)
        return self.views[index]


def normalized(ops: "Ops", x: Tensor, mixture: Mixture, norm: Norm) -> tuple[Tensor, Tensor]:
    """What the experts read, and what the router does."""
    rows, gains = ops.rms_norm(x, norm), mixture.router_gains
    return rows, rows if gains is None else ops.rms_norm(x, Norm(gains, norm.eps))


def one_by_one(ops: "Ops", x: Tensor, mixture: Mixture, norm: Norm, residual: Tensor) -> Tensor:
    def through(linears: tuple[Linear, ...], rows: Tensor) -> Tensor:
        inner = ops.linear(rows, linears[0], LinearSpec(gate=mixture.activation))
        return ops.linear(inner, linears[1], LinearSpec())

    x, routed = normalized(ops, x, mixture, norm)
    logits = ops.linear(routed, mixture.router, LinearSpec(logits=True))
    weights, chosen = logits[:, : mixture.count].softmax(-1).topk(mixture.top)
    if mixture.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if mixture.scales is not None:
        weights *= mixture.scales[chosen]
    total = residual.to(torch.float32, copy=True)
    if mixture.shared:
        total.addcmul_(through(mixture.shared, x), logits[:, mixture.count, None].sigmoid())

    chosen, pairs = chosen.flatten().sort(stable=True)
    experts, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
    shares = (pairs // mixture.top).split(counts), weights.view(-1, 1)[pairs].split(counts)
    for expert, rows, weight in zip(experts, *shares, strict=True):
        if len(rows) == len(x):  # as in decoding, where gathers would cost more than a small expert
            total.addcmul_(through(mixture.expert(ops, expert), x), weight)
        else:
            total.index_add_(0, rows, through(mixture.expert(ops, expert), x[rows]) * weight)
    return residual.copy_(total)


def _view(stack: Weight, expert: int, count: int) -> Weight:
    height = stack.shape[0] // count
    rows = slice(expert * height, (expert + 1) * height)
    if isinstance(stack, Tensor):
        return stack[rows]
    return replace(stack, **{name: part[rows] for name, part in by_row(stack).items()})
