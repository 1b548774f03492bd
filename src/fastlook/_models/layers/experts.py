"""A feed-forward part that sends each token to a few of many small MLPs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlook._checkpoint.experts import StackedExperts
from fastlook._errors import LoadError
from fastlook._models.layers.loader import Loader, Projection
from fastlook._models.layers.mlp import MLPConfig
from fastlook._ops.experts import Mixture
from fastlook._ops.reference import Ops
from fastlook._ops.types import Activation, Linear, Norm


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    top: int  # how many of them a token uses
    width: int
    shared_width: int = 0  # of an expert that every token uses, scaled by a sigmoid
    renormalize: bool = True  # whether the chosen experts' weights add up to 1
    activation: Activation = "silu"
    scaled: bool = False  # Gemma's `router`, which has its own norm weights and scales each expert's result

    @property
    def sharded(self) -> dict[str, str]:
        shared = {"shared_width": "shared expert's width of {}"} if self.shared_width else {}
        return {"width": "expert width of {}"} | shared

    @property
    def router_rows(self) -> int:
        """Padded, since cuBLAS is slow on odd sizes."""
        return -(-(self.count + bool(self.shared_width)) // 8) * 8

    def projections(self, hidden: int) -> tuple[Projection, ...]:
        """Those that run as plain linears."""
        return MLPConfig(self.shared_width).projections(hidden) if self.shared_width else ()

    def stacks(self, hidden: int) -> tuple[Projection, Projection]:
        return (
            Projection({"gate_up_proj": self.count * 2 * self.width}, hidden),
            Projection({"down_proj": self.count * hidden}, self.width, all_reduced=True),
        )

    def working_width(self, hidden: int) -> int:
        """The 16-bit values that a row holds at once: each of its experts' two results, and its logits."""
        return (self.top + 1) * (max(self.width, self.shared_width) + hidden + 8) + 2 * self.router_rows

    def load(self, loader: Loader, hidden: int) -> "Experts":
        """`loader` is at the scope that holds `experts`."""
        weights, (gate_up, down) = loader.weights, self.stacks(hidden)
        gates = [weights.tensor("router.proj.weight" if self.scaled else "gate.weight", self.count, hidden)]
        if self.shared_width:
            gates.append(weights.tensor("shared_expert_gate.weight", 1, hidden))
        router = F.pad(torch.cat(gates), (0, 0, 0, self.router_rows - sum(map(len, gates))))

        def reading(*share: int) -> Loader:
            source = StackedExperts(weights.source, self.count, *share)
            return replace(loader, weights=replace(weights, source=source), adapters=()).under("experts")

        linears = (
            loader.keep(loader.ops.prepare(router)),
            replace(reading(loader.rank, loader.ranks), rank=0, ranks=1).linear(gate_up),
            reading().linear(down),
        )
        shared = tuple(map(loader.under("shared_expert").linear, self.projections(hidden)))
        mixture = Mixture(self.count, self.top, self.renormalize, self.activation, *linears, shared)
        if self.scaled:
            gains = weights.tensor("router.scale", hidden) * hidden**-0.5
            scales = weights.tensor("router.per_expert_scale", self.count).float()
            mixture = replace(mixture, router_gains=gains, scales=scales)
        return Experts(mixture)


@dataclass(frozen=True, eq=False)
class Experts:
    mixture: Mixture

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.mixture.router, self.mixture.gate_up, self.mixture.down, *self.mixture.shared

    @property
    def idle_bytes(self) -> int:
        """Those of the experts that a token does not use."""
        mixture = self.mixture
        return (mixture.gate_up.nbytes + mixture.down.nbytes) // mixture.count * (mixture.count - mixture.top)

    def __call__(self, ops: Ops, hidden: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        return ops.experts(hidden, self.mixture, norm, residual)


def read_ffn(text: Any, layer: int) -> MLPConfig | ExpertsConfig:
    """A layer's feed-forward part in any of Qwen's text configs."""
    count = getattr(text, "num_experts", 0)
    is_dense = layer in (getattr(text, "mlp_only_layers", None) or ())
    if not count or is_dense or (layer + 1) % getattr(text, "decoder_sparse_step", 1):
        return MLPConfig(text.intermediate_size)
    top, width = text.num_experts_per_tok, text.moe_intermediate_size
    if not 0 < top <= count or width <= 0:
        raise LoadError(
            f"config.json sets num_experts_per_tok={top} and moe_intermediate_size={width}. Both must be "
            f"above 0, and the first at most num_experts={count}."
        )
    # Only qwen3_moe reads this setting. The others renormalise whatever their configs say.
    renormalize = text.model_type != "qwen3_moe" or text.norm_topk_prob
    return ExpertsConfig(count, top, width, getattr(text, "shared_expert_intermediate_size", 0), renormalize)
