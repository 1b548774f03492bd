"""Per-layer embeddings: each block gets a small vector of its own for each token. No rank shards them."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from fastlook._models.layers.loader import Loader, Projection
from fastlook._ops.reference import Ops
from fastlook._ops.types import Activation, Linear, LinearSpec, Norm, PostNorm

_HALF = 0.5**0.5  # the weight of each of the vector's two parts


@dataclass(frozen=True)
class PerLayerGateConfig:
    width: int
    activation: Activation

    sharded: ClassVar[dict[str, str]] = {}

    def projections(self, hidden: int) -> tuple[Projection, ...]:
        return (
            Projection({"per_layer_input_gate": self.width}, hidden),
            Projection({"per_layer_projection": hidden}, self.width),
        )

    def load(self, block: Loader, hidden: int) -> "PerLayerGate":
        return PerLayerGate(self.activation, *map(block.unsharded.linear, self.projections(hidden)))


@dataclass(frozen=True, eq=False)
class PerLayerGate:
    activation: Activation
    gate: Linear
    output: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate, self.output

    def __call__(self, ops: Ops, hidden: Tensor, own: Tensor) -> Tensor:
        gated = ops.linear(hidden, self.gate, LinearSpec(gate=self.activation, factor=own))
        return ops.linear(gated, self.output, LinearSpec())


@dataclass(frozen=True, eq=False)
class PerLayerEmbedding:
    table: Tensor
    projection: Linear
    post: PostNorm

    @classmethod
    def load(
        cls, body: Loader, vocab: int, hidden: int, blocks: int, width: int, eps: float, on_host: bool
    ) -> "PerLayerEmbedding":
        read = body.weights.pinned if on_host else body.weights.tensor
        projection = Projection({"per_layer_model_projection": blocks * width}, hidden)
        weight = body.weights.tensor("per_layer_projection_norm.weight", width)
        return cls(
            read("embed_tokens_per_layer.weight", vocab, blocks * width),
            replace(body.unsharded, quantizer=None, keep=lambda linear: linear).linear(projection),
            PostNorm(Norm(weight * _HALF, eps * hidden)),  # as if its input were divided by sqrt(hidden)
        )

    def __call__(self, ops: Ops, tokens: Tensor, hidden: Tensor) -> Tensor:
        """[blocks, rows, width]"""
        width = len(self.post.norm.weight)
        embedded = ops.embed(tokens, tokens, self.table, scale=_HALF * width**0.5).view(-1, width)
        projected = ops.linear(hidden, self.projection, LinearSpec()).view(-1, width)
        both = ops.add_normed(embedded, self.post, projected)
        return both.view(len(hidden), -1, width).transpose(0, 1).contiguous()
