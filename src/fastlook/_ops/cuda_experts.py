"""A mixture of experts on CUDA. Routing stays on the device, and launches depend only on the row count."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastlook._errors import LoadError
from fastlook._kernels import experts
from fastlook._kernels.experts import ROUTING_THREADS, Layer, Plan, Shared, Stack
from fastlook._kernels.launcher import Launcher
from fastlook._ops.experts import Mixture, normalized
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear, LinearSpec, Norm

_MOST_ROUTER_ROWS = 16  # each reads the whole router, so more go to cuBLAS


class _Planned(NamedTuple):
    layer: Layer
    plan: Plan
    stacks: tuple[tuple[Tensor, Tensor, Tensor | None, Tensor | None], ...]  # gate_up's arguments, and down's


class Mixtures:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._planned: dict[Mixture, _Planned] = {}

    def run(self, ops: Ops, x: Tensor, mixture: Mixture, norm: Norm, residual: Tensor | None) -> Tensor:
        if mixture not in self._planned:
            self._planned[mixture] = self._plan(mixture)
        layer, plan, stacks = self._planned[mixture]
        launch, (rows, hidden) = self._launcher, x.shape
        total = x.new_empty(x.shape) if residual is None else (residual := residual.contiguous())
        x, logits = self._route(ops, plan, x.contiguous(), mixture, norm)
        apart = None
        if layer.shared == Shared.APART:
            gated = ops.linear(x, mixture.shared[0], LinearSpec(gate=mixture.activation))
            apart = ops.linear(gated, mixture.shared[1], LinearSpec())
        pairs, width = rows * layer.slots, layer.down.columns
        inner = x.new_empty(pairs, width)
        if rows <= plan.most_rows:
            launch(plan.rows[0], (rows, width // 8, layer.slots), x, *stacks[0], inner, logits)
            routing = logits, mixture.scales, apart
            launch(plan.rows[1], (rows, hidden // 16), inner, *stacks[1], total, *routing, residual)
            return total

        most_jobs = min(pairs, pairs // plan.job_rows + layer.count + 1)
        sizes = 2 * pairs, pairs, 4 * most_jobs, 2
        choices, order, jobs, queue = (x.new_empty(size, dtype=torch.int32) for size in sizes)
        results = x.new_empty(pairs, hidden)
        launch(plan.choose, (-(-32 * rows // ROUTING_THREADS),), logits, mixture.scales, rows, choices)
        launch(plan.group, (1,), choices, pairs, order, jobs, most_jobs, queue)
        if plan.boxes:
            maps = b"".join(launch.tensor_map(matrix) for stack in stacks for matrix in stack[:2])
            launch(plan.boxes, (launch.card.multiprocessors,), x, inner, results, order, jobs, queue, maps)
        else:
            steps = (x, 2 * width, inner), (inner, hidden, results)
            for kernel, stack, (source, features, out) in zip(plan.groups, stacks, steps, strict=True):
                grid = -(-2 * features // kernel.threads), most_jobs
                launch(kernel, grid, source, *stack, out, jobs, order)
        grid = rows, -(-hidden // (8 * ROUTING_THREADS))
        launch(plan.combine, grid, results, choices, logits, apart, residual, total)
        return total

    def _route(self, ops: Ops, plan: Plan, x: Tensor, mixture: Mixture, norm: Norm) -> tuple[Tensor, Tensor]:
        """x after its norm, and logits in float32: rounded ones would often choose other experts."""
        router = mixture.router.weight.data
        if len(x) > _MOST_ROUTER_ROWS:
            x, routed = normalized(ops, x, mixture, norm)
            if x.is_cuda:
                return x, torch.mm(routed, router.T, out_dtype=torch.float32)
            return x, routed.float() @ router.float().T
        gains = norm.weight if mixture.router_gains is None else mixture.router_gains
        rows, logits = torch.empty_like(x), x.new_empty(len(x), len(router), dtype=torch.float32)
        grid = len(router) // experts.ROUTER_FEATURES, len(x)
        self._launcher(plan.router, grid, x, router, gains, norm.weight, float(norm.eps), rows, logits)
        return rows, logits

    def _plan(self, mixture: Mixture) -> _Planned:
        if mixture.top > experts.MOST_TOP:
            raise LoadError(
                f"fastlook's kernels run up to {experts.MOST_TOP} experts a token, and this model uses "
                f'{mixture.top}. Load it with dtype="float32", which does without them.'
            )
        routed = mixture.gate_up, mixture.down
        shapes = [_stack(linear, mixture.count) for linear in routed]
        plain = [each for each in mixture.shared if each.weight.order is None and not each.low_rank]
        is_alike = shapes == [_stack(each, 1) for each in plain]
        shared = Shared.AS_SLOT if is_alike else Shared.APART if mixture.shared else Shared.NONE
        routing = mixture.count, mixture.top, mixture.renormalize, mixture.activation
        layer = Layer(*routing, shared, mixture.router.weight.rows, *shapes)
        stacks = tuple(
            (a.weight.data, b.weight.data, a.weight.scales, b.weight.scales)
            for a, b in zip(routed, mixture.shared if is_alike else routed, strict=True)
        )
        return _Planned(layer, experts.plan_experts(self._launcher.card, layer), stacks)


def _stack(linear: Linear, count: int) -> Stack:
    matrix = linear.weight
    return Stack(matrix.format, matrix.rows // count, matrix.columns, matrix.group)
