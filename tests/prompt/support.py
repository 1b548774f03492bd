"""Tokenizers of both kinds, and builders over them."""

import functools
from dataclasses import replace

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from fastlook import Limits
from fastlook._models.registry import family_of
from fastlook._prompt.builder import PromptBuilder
from tests.support.checkpoints import opened, tiny_tokenizer


def builder_for(checkpoint, context=4096, limits=None, **changes):
    checkpoint = replace(opened(checkpoint) if isinstance(checkpoint, str) else checkpoint, **changes)
    return PromptBuilder(checkpoint, family_of(checkpoint).vision, limits or Limits(), context)


@functools.cache
def byte_level():
    """The tiny checkpoints' tokenizer, with added tokens that are not marked special."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "zebra", "日本"])
    return tokenizer


@functools.cache
def sentencepiece():
    """Like Llama 2's: spaces are ▁, one is put first, and unknown characters fall back to bytes."""
    merges = [("▁", "a"), ("▁", "▁"), ("a", "b"), ("▁a", "b"), (">", "▁"), ("▁", "<")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *'▁abcs<>/[]:,"{}é中']
    pieces += map("".join, merges)
    model = models.BPE({p: i for i, p in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True)
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<unk>", "<s>", "</s>", AddedToken("<|end|>", rstrip=True, special=True)])
    backend.add_tokens([AddedToken("[TOOL]", normalized=True)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


TOKENIZERS = [byte_level, sentencepiece]
both_kinds = pytest.mark.parametrize("make", TOKENIZERS)
