"""The one decoder: Llama's shape, which Mistral and Qwen share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastlook._checkpoint.weights import Weights
from fastlook._kernels.packing import Format
from fastlook._models.decoder_config import DecoderConfig
from fastlook._ops.reference import Ops
from fastlook._ops.types import Attention, Linear, Norm, Step
from fastlook._quant.concat import stack_rows
from fastlook._quant.scheme import Scheme
from fastlook._quant.weight import Quantizer, Weight


@dataclass(frozen=True, eq=False)
class Layer:
    attention: Attention
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.attention.qkv, self.output, self.gate_up, self.down


class DeepFeatures(NamedTuple):
    """Image features that are added after each of the first layers."""

    rows: Tensor  # [n]
    features: Tensor  # [layers, n, hidden]


@dataclass(frozen=True, eq=False)
class Decoder:
    config: DecoderConfig
    ops: Ops
    embedding: Tensor
    frequencies: Tensor
    axes: Tensor
    layers: list[Layer]
    norm: Norm
    head: Linear

    def forward(
        self,
        hidden: Tensor,
        step: Step,
        cache: Sequence[Tensor],
        deep: DeepFeatures | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """Runs the layers over embeddings [rows, hidden], which it overwrites. Returns the `wanted` rows."""
        ops = self.ops
        table = ops.rotary_table(step.positions, self.frequencies, self.axes, self.config.rotary.gain)
        for index, layer in enumerate(self.layers):
            if deep is not None and 0 < index <= len(deep.features):
                hidden.index_add_(0, deep.rows, deep.features[index - 1])
            qkv = ops.project_qkv(hidden, layer.attention, table, cache[index], step)
            attended = ops.attend(qkv, layer.attention, cache[index], step)
            del qkv
            if wanted is not None and layer is self.layers[-1]:  # other rows have left all that they owe
                hidden, attended = hidden[wanted], attended[wanted]
                if not len(wanted):
                    break
            hidden = ops.project_add(attended, layer.output, hidden)
            del attended
            hidden = ops.feed_forward(hidden, layer.mlp_norm, layer.gate_up, layer.down)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.project_logits(hidden, self.norm, self.head)

    def distinct_layers(self) -> "Decoder":
        """This decoder with one layer of each kind, which is enough to meet every kernel that it needs."""
        kinds = {(layer.attention.window, *(x.layout for x in layer.linears)): layer for layer in self.layers}
        return replace(self, layers=list(kinds.values()))

    @property
    def weight_bytes(self) -> int:
        """What one token reads."""
        return sum(linear.nbytes for layer in self.layers for linear in layer.linears) + self.head.nbytes

    @property
    def kv_bytes_per_token(self) -> int:
        return self.config.kv_bytes_per_token(self.embedding.itemsize)


def packed_bytes(config: DecoderConfig, itemsize: int, scheme: Scheme | None) -> int:
    """The size of every layer's matrices."""
    hidden, inner, q_width = config.hidden_size, config.intermediate_size, config.heads * config.head_dim
    qkv_width = q_width + 2 * config.kv_heads * config.head_dim
    shapes = ((qkv_width, hidden), (hidden, q_width), (2 * inner, hidden), (hidden, inner))
    if scheme is None:
        return config.layers * sum(n * k * itemsize for n, k in shapes)
    step = Format[scheme.kind.upper()].step_columns  # a GPU's kernels pad each row to whole steps
    return config.layers * sum(scheme.matrix_bytes(n, -(-k // step) * step) for n, k in shapes)


def load_product(
    scope: Weights, ops: Ops, quantizer: Quantizer | None, columns: int, biased: bool, **parts: int
) -> Linear:
    """Stacks the named layers, each with that many rows."""
    matrices = (scope.matrix(f"{name}.weight", rows, columns) for name, rows in parts.items())
    weight = stack_rows([quantizer(m) if quantizer and isinstance(m, Tensor) else m for m in matrices])
    bias = torch.cat([scope.tensor(f"{name}.bias", n) for name, n in parts.items()]) if biased else None
    return ops.prepare(weight, bias)


def load_rounded_head(
    config: DecoderConfig, body: Weights, top: Weights, ops: Ops, quantizer: Quantizer
) -> Linear:
    head = _read_head(config, body, top)
    return ops.prepare(quantizer(head) if isinstance(head, Tensor) else head)


def _read_head(config: DecoderConfig, body: Weights, top: Weights) -> Weight:
    if config.tied_head:
        return body.tensor("embed_tokens.weight", config.vocab_size, config.hidden_size)
    return top.matrix("lm_head.weight", config.vocab_size, config.hidden_size)


def load_decoder(
    config: DecoderConfig,
    body: Weights,
    top: Weights,
    ops: Ops,
    quantizer: Quantizer | None = None,
    keep: Callable[[Linear], Linear] = lambda linear: linear,
    on_layer: Callable[[], object] = lambda: None,
    embedding_on_host: bool = False,
    ready: Mapping[str, Linear] | None = None,
    head: Linear | None = None,
) -> Decoder:
    """Reads one matrix at a time, so a model that is quantized here is never whole on the device.

    `ready` holds products that are already prepared, each by the path of its first layer.
    """
    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    q_width, kv_width = config.heads * head_dim, config.kv_heads * head_dim

    def norm(scope: Weights, name: str, width: int = hidden) -> Norm:
        return Norm(scope.tensor(f"{name}.weight", width), config.norm_eps)

    def linear(scope: Weights, columns: int, biased: bool, **parts: int) -> Linear:
        if ready and (found := ready.get(scope.prefix + next(iter(parts)))):
            return found
        return keep(load_product(scope, ops, quantizer, columns, biased, **parts))

    def layer(scope: Weights, window: int | None) -> Layer:
        on_layer()
        attn, mlp = scope.under("self_attn"), scope.under("mlp")
        attention = Attention(
            norm=norm(scope, "input_layernorm"),
            qkv=linear(attn, hidden, config.qkv_bias, q_proj=q_width, k_proj=kv_width, v_proj=kv_width),
            q_norm=norm(attn, "q_norm", head_dim) if config.qk_norm else None,
            k_norm=norm(attn, "k_norm", head_dim) if config.qk_norm else None,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=head_dim,
            window=window,
        )
        return Layer(
            attention=attention,
            output=linear(attn, q_width, config.output_bias, o_proj=hidden),
            mlp_norm=norm(scope, "post_attention_layernorm"),
            gate_up=linear(mlp, hidden, config.mlp_bias, gate_proj=inner, up_proj=inner),
            down=linear(mlp, inner, config.mlp_bias, down_proj=hidden),
        )

    embedding = body.tensor("embed_tokens.weight", config.vocab_size, hidden)
    if embedding_on_host and embedding.is_cuda and (head or not config.tied_head):
        embedding = embedding.cpu().pin_memory()
    head = head or ops.prepare(embedding if config.tied_head else _read_head(config, body, top))
    layers = [layer(body.under(f"layers.{index}"), window) for index, window in enumerate(config.windows)]
    return Decoder(
        config=config,
        ops=ops,
        embedding=embedding,
        frequencies=torch.tensor(config.rotary.frequencies, dtype=torch.float32, device=body.device),
        axes=torch.tensor(config.rotary.axes, dtype=torch.int32, device=body.device),
        layers=layers,
        norm=norm(body, "norm"),
        head=head,
    )
