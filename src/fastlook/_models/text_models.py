"""The language models that the one decoder runs, read from transformers' configs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._errors import LoadError
from fastlook._kernels.delta import HEAD_DIMS
from fastlook._models.decoder import DecoderConfig
from fastlook._models.family import Family
from fastlook._models.layers.attention import AttentionConfig
from fastlook._models.layers.block import BlockConfig
from fastlook._models.layers.experts import read_ffn
from fastlook._models.layers.gated_delta import GatedDeltaConfig
from fastlook._models.layers.mlp import MLPConfig
from fastlook._models.layers.rotary import read_rotary

_COUNTS = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)


def _llama(text: Any, attention: AttentionConfig) -> list[BlockConfig]:
    attention = replace(attention, qkv_bias=text.attention_bias, output_bias=text.attention_bias)
    return [
        BlockConfig(attention, MLPConfig(text.intermediate_size, bias=text.mlp_bias))
    ] * text.num_hidden_layers


def _mistral(text: Any, attention: AttentionConfig, usual: str = "sliding_attention") -> list[BlockConfig]:
    kinds = getattr(text, "layer_types", None) or [usual] * text.num_hidden_layers
    windows = (text.sliding_window if kind == "sliding_attention" else None for kind in kinds)
    return [
        BlockConfig(replace(attention, window=window), MLPConfig(text.intermediate_size))
        for window in windows
    ]


def _qwen2(text: Any, attention: AttentionConfig) -> list[BlockConfig]:
    return _mistral(text, replace(attention, qkv_bias=True), "full_attention")


def _qwen3(text: Any, attention: AttentionConfig) -> list[BlockConfig]:
    bias = text.attention_bias
    return _mistral(text, replace(attention, qkv_bias=bias, output_bias=bias, qk_norm=True), "full_attention")


def _qwen3_5(text: Any, attention: AttentionConfig) -> list[BlockConfig]:
    bias, dim = text.attention_bias, text.linear_key_head_dim
    if dim not in HEAD_DIMS or text.linear_value_head_dim != dim or text.linear_conv_kernel_dim != 4:
        raise LoadError(
            f"fastlook runs gated delta nets whose keys and values have one width among {HEAD_DIMS}, after a "
            "convolution of width 4. This model's config.json asks for another shape."
        )
    mixers: dict[str, Any] = {
        "full_attention": replace(attention, qkv_bias=bias, output_bias=bias, qk_norm=True, layout="qgkv"),
        "linear_attention": GatedDeltaConfig(text.linear_num_key_heads, text.linear_num_value_heads, dim),
    }
    return [BlockConfig(mixers[kind], read_ffn(text, layer)) for layer, kind in enumerate(text.layer_types)]


def _qwen3_moe(text: Any, attention: AttentionConfig) -> list[BlockConfig]:
    bias, window = text.attention_bias, getattr(text, "sliding_window", None)
    attention = replace(attention, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)
    return [BlockConfig(attention, read_ffn(text, layer)) for layer in range(text.num_hidden_layers)]


TEXT_MODELS: dict[str, Callable[[Any, AttentionConfig], list[BlockConfig]]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5,
    "qwen3_moe": _qwen3_moe,
}


def text_family(checkpoint: Checkpoint) -> Family:
    return Family(read_decoder(checkpoint), None, body_prefixes=("model", "", "model.language_model"))


def read_decoder(
    checkpoint: Checkpoint, kind: str | None = None, axes: Callable[[int], list[int]] | None = None
) -> DecoderConfig:
    """`kind` names a text model whose config goes by another name. `axes(pairs)` gives each pair's axis."""
    text = getattr(checkpoint.config, "text_config", checkpoint.config)
    kind = kind or text.model_type
    if kind not in TEXT_MODELS:
        raise LoadError(
            f"{checkpoint.name} is built on a {kind!r} language model, which is not supported. "
            f"fastlook runs: {', '.join(TEXT_MODELS)}."
        )
    if text.hidden_act not in ("silu", "swish"):
        raise LoadError(
            f"{checkpoint.name} sets hidden_act={text.hidden_act!r}; fastlook's decoder runs 'silu'."
        )
    check_counts(checkpoint, text)
    is_qwen3_5 = kind.startswith("qwen3_5")
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    rotary = read_rotary(text.rope_parameters, head_dim, text.max_position_embeddings, is_qwen3_5)
    if axes:
        pairs, rotary = len(rotary.axes), replace(rotary, axes=tuple(axes(len(rotary.axes))))
        if len(rotary.axes) != pairs:
            raise LoadError(f"This model's mrope_section must add up to {pairs}, not {len(rotary.axes)}.")
    attention = AttentionConfig(text.num_attention_heads, text.num_key_value_heads, head_dim, rotary)
    return DecoderConfig(
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        blocks=tuple(TEXT_MODELS[kind](text, attention)),
        norm_eps=text.rms_norm_eps,
        max_positions=_max_positions(text),
        tied_head=is_tied(checkpoint, text),
        norm_offset=is_qwen3_5,
    )


def check_counts(checkpoint: Checkpoint, text: Any) -> None:
    for name in _COUNTS:
        if not (count := vars(text).get(name, 1)) > 0:
            raise LoadError(f"config.json of {checkpoint.name} sets {name}={count}, which must be above 0.")


def _max_positions(text: Any) -> int:
    """Qwen's instructions for long contexts add YaRN and leave `max_position_embeddings` as it was."""
    rotary = text.rope_parameters
    if rotary.get("rope_type") == "yarn" and rotary.get("factor"):
        stretched = int(rotary["factor"] * rotary["original_max_position_embeddings"])
        return max(text.max_position_embeddings, stretched)
    return text.max_position_embeddings


def is_tied(checkpoint: Checkpoint, text: Any) -> bool:
    """Older checkpoints say so in the text config alone; they are believed if they store no head."""
    if getattr(checkpoint.config, "tie_word_embeddings", False):
        return not checkpoint.weights.has_own_head()  # a fine-tune may have trained the two apart
    heads = ("lm_head.weight", "language_model.lm_head.weight")
    return getattr(text, "tie_word_embeddings", False) and not any(map(checkpoint.weights.has, heads))
