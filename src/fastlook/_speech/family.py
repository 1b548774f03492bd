"""Higgs Audio as two decoders that share their attention: one reads text, and one reads and writes frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._errors import LoadError
from fastlook._models.decoder import Decoder, DecoderConfig, Head
from fastlook._models.family import Family, Sliced
from fastlook._models.layers.block import Block
from fastlook._models.layers.loader import Loader
from fastlook._models.registry import SPEECH_MODEL
from fastlook._models.text_models import read_decoder
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear
from fastlook._speech.codebooks import Codebooks

# transformers' spelling, then the original layout's.
_CODE_TABLES = ("model.embed_audio_tokens.embed_audio_tokens", "audio_codebook_embeddings")
_HEADS = ("audio_lm_head", "audio_decoder_proj.audio_lm_head")


class FrameEncoder:
    """A frame's embedding is the sum of its codes'."""

    def __init__(self, table: Tensor, books: Codebooks, ops: Ops) -> None:
        self._table, self._offsets, self._ops = table, ops.upload(books.offsets), ops

    def __call__(self, clips: Sequence[tuple[np.ndarray, Any]]) -> Sliced[list[Tensor]]:
        yield 0
        return [self.codes(self._ops.upload(frames)).sum(1)[None] for frames, _ in clips]

    def codes(self, frames: Tensor) -> Tensor:
        """[frames, codebooks, hidden]"""
        ids = (frames + self._offsets).flatten()
        return self._ops.embed(ids, self._offsets, self._table).unflatten(0, frames.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class SpeechFamily(Family):
    """`decoder` is for the memory plan: two MLPs weigh as much as one of twice the width."""

    text: DecoderConfig
    books: Codebooks

    def load_encoder(self, weights: Weights, ops: Ops) -> FrameEncoder:
        shape = self.books.count * self.books.size, self.text.hidden_size
        return FrameEncoder(
            weights.find(*_CODE_TABLES, holding="weight").tensor("weight", *shape), self.books, ops
        )

    def load_head(self, weights: Weights, ops: Ops, quantizer: object = None) -> Linear:
        """It is small, so it is never quantized. The text head is never loaded."""
        shape = self.books.count * self.books.size, self.text.hidden_size
        return ops.prepare(weights.find(*_HEADS, holding="weight").matrix("weight", *shape))

    def load_decoders(
        self, loader: Loader, head: Linear | None = None, embedding_on_host: bool = False
    ) -> list[Decoder]:
        config, body = self.text, replace(loader, weights=self.body(loader.weights))
        hidden, eps = config.hidden_size, config.norm_eps
        embedding = body.weights.tensor("embed_tokens.weight", config.vocab_size, hidden)
        text, blocks = replace(config.load_blocks(body), embedding=embedding), []
        for index, block in enumerate(text.blocks):
            layer = body.under(f"layers.{index}")
            norms = tuple(
                layer.norm(f"audio_{name}_layernorm", hidden, eps) for name in ("input", "post_attention")
            )
            blocks.append(
                Block(block.mixer, config.blocks[index].ffn.load(layer.under("audio_mlp"), hidden), norms)
            )
        ending = Head(body.norm("norm", hidden, eps), head or self.load_head(loader.weights, loader.ops))
        # Its one token stands for the latest frame, whose embedding the sampler writes.
        return [text, replace(text, blocks=blocks, embedding=embedding.new_zeros(1, hidden), head=ending)]


def speech_family(checkpoint: Checkpoint, max_positions: int | None = None) -> SpeechFamily:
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
    text = replace(read_decoder(checkpoint, "llama"), tied_head=True)
    as_large = replace(
        text,
        blocks=tuple(
            replace(block, ffn=replace(block.ffn, width=2 * block.ffn.width)) for block in text.blocks
        ),
        vocab_size=text.vocab_size + 2 * books.count * books.size,
        max_positions=min(text.max_positions, max_positions or text.max_positions),
    )
    return SpeechFamily(as_large, None, ("model", ""), text=text, books=books)
