"""Higgs Audio's weights, as two decoders that share their attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._errors import LoadError
from fastlook._models.decoder import Decoder, Layer, load_decoder, load_product
from fastlook._models.decoder_config import DecoderConfig
from fastlook._models.registry import SPEECH_MODEL
from fastlook._models.text_models import read_decoder
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear, Norm
from fastlook._quant.weight import Quantizer
from fastlook._speech.codebooks import Codebooks

# transformers' spelling, then the original layout's.
_CODE_TABLES = ("model.embed_audio_tokens.embed_audio_tokens", "audio_codebook_embeddings")
_HEADS = ("audio_lm_head", "audio_decoder_proj.audio_lm_head")


@dataclass(frozen=True, eq=False)
class Network:
    text: Decoder  # only reads: the checkpoint's text head is never loaded
    audio: Decoder  # its vocabulary is every codebook's codes, one codebook after another
    books: Codebooks


def read_shapes(checkpoint: Checkpoint) -> tuple[DecoderConfig, Codebooks]:
    config = checkpoint.config
    if config.model_type != SPEECH_MODEL:
        raise LoadError(f"{checkpoint.name} cannot speak. Speech needs a Higgs Audio v2 model.")
    books = Codebooks(
        config.num_codebooks, config.codebook_size, config.audio_stream_bos_id, config.audio_stream_eos_id
    )
    if not 0 < books.begin < books.end < books.size:
        raise LoadError(
            f"config.json of {checkpoint.name} has codebook_size {books.size}, which must include its "
            f"audio_stream_bos_id {books.begin} and, after that, audio_stream_eos_id {books.end}."
        )
    return replace(read_decoder(checkpoint, "llama"), tied_head=True), books


def load_network(
    config: DecoderConfig,
    books: Codebooks,
    weights: Weights,
    ops: Ops,
    quantizer: Quantizer | None,
    keep: Callable[[Linear], Linear],
    on_layer: Callable[[], object],
) -> Network:
    """`on_layer` is called twice for each layer."""
    hidden, inner, codes = config.hidden_size, config.intermediate_size, books.count * books.size
    body = weights.find("model", "", holding="embed_tokens.weight")
    text = load_decoder(config, body, weights, ops, quantizer, keep, on_layer)

    def linear(mlp: Weights, columns: int, **parts: int) -> Linear:
        return keep(load_product(mlp, ops, quantizer, columns, config.mlp_bias, **parts))

    def for_audio(layer: Layer, scope: Weights) -> Layer:
        on_layer()
        first_norm, second_norm = (
            Norm(scope.tensor(f"audio_{name}_layernorm.weight", hidden), config.norm_eps)
            for name in ("input", "post_attention")
        )
        return replace(
            layer,
            attention=replace(layer.attention, norm=first_norm),
            mlp_norm=second_norm,
            gate_up=linear(scope.under("audio_mlp"), hidden, gate_proj=inner, up_proj=inner),
            down=linear(scope.under("audio_mlp"), inner, down_proj=hidden),
        )

    audio = replace(
        text,
        config=replace(config, vocab_size=codes, tied_head=False),
        embedding=weights.find(*_CODE_TABLES, holding="weight").tensor("weight", codes, hidden),
        layers=[for_audio(layer, body.under(f"layers.{index}")) for index, layer in enumerate(text.layers)],
        head=ops.prepare(weights.find(*_HEADS, holding="weight").matrix("weight", codes, hidden)),
    )
    return Network(text, audio, books)
