"""A block with a norm after each half as well as before it, and what Gemma 4 adds to one."""

from dataclasses import dataclass

from torch import Tensor

from fastlook._models.layers.block import Block, BlockConfig, all_reduce
from fastlook._models.layers.experts import Experts, ExpertsConfig
from fastlook._models.layers.loader import Loader
from fastlook._models.layers.per_layer import PerLayerGate, PerLayerGateConfig
from fastlook._ops.reference import Ops
from fastlook._ops.types import LinearSpec, Norm, PostNorm


@dataclass(frozen=True)
class SandwichConfig(BlockConfig):
    norm_names: tuple[str, ...] = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    experts: ExpertsConfig | None = None  # beside `ffn`
    per_layer: PerLayerGateConfig | None = None
    scaled: bool = False  # whether a stored factor ends the block

    def load(self, loader: Loader, hidden: int, eps: float, group: int) -> "Sandwich":
        def norm(name: str) -> Norm:
            return loader.norm(name, hidden, eps)

        before_mixer, after_mixer, before_ffn, after_ffn = (norm(f"{x}_layernorm") for x in self.norm_names)
        norms, posts = [before_mixer, before_ffn], [PostNorm(after_mixer), PostNorm(after_ffn)]
        if self.experts:
            norms.append(norm("pre_feedforward_layernorm_2"))
            posts[1] = PostNorm(after_ffn, None, tuple(norm(f"post_feedforward_layernorm_{n}") for n in "12"))
        if self.per_layer:
            posts.append(PostNorm(norm("post_per_layer_input_norm")))
        if self.scaled:
            posts[-1] = posts[-1]._replace(scale=loader.weights.tensor("layer_scalar", 1))
        return Sandwich(
            self.mixer.load(loader, hidden, eps, group),
            self.ffn.load(loader.under("mlp"), hidden),
            tuple(norms),
            tuple(posts),
            self.experts.load(loader, hidden) if self.experts else None,
            self.per_layer.load(loader, hidden) if self.per_layer else None,
        )


@dataclass(frozen=True, eq=False)
class Sandwich(Block):
    posts: tuple[PostNorm, ...]
    experts: Experts | None
    per_layer: PerLayerGate | None

    def finish(self, ops: Ops, rows: list[Tensor]) -> Tensor:
        def add(hidden: Tensor, post: PostNorm, *results: Tensor) -> Tensor:
            return ops.add_normed(hidden, post, *(all_reduce(ops, each) for each in results))

        hidden = add(rows[0], self.posts[0], ops.linear(rows.pop(1), self.mixer.output, LinearSpec()))
        results = [self.ffn(ops, hidden, self.norms[1], None)]
        if self.experts:
            results.append(self.experts(ops, hidden, self.norms[2], None))
        hidden = add(hidden, self.posts[1], *results)
        if self.per_layer:
            return ops.add_normed(hidden, self.posts[2], self.per_layer(ops, hidden, rows[1]))
        return hidden
