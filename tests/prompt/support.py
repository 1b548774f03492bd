"""Tokenizers of both kinds, and builders over them."""

import functools
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

import fastlook
from fastlook import Limits, Stream
from fastlook._models.registry import family_of
from fastlook._prompt.builder import PromptBuilder
from fastlook._prompt.thinking import Thinking
from fastlook._runtime.sequence import Trace
from tests.support.checkpoints import opened, scratch_folder, tiny_checkpoint
from tests.support.tokens import tiny_tokenizer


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


def tokenizer_with(plain=(), special=()):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(plain))
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def loaded_with(tokenizer, template, model_type="llama", draft=None):
    """A tiny Llama with another tokenizer and template, whose replies are read as `model_type`'s are."""
    folder = shutil.copytree(tiny_checkpoint("llama"), scratch_folder() / "model")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)

    def thinking(checkpoint, encode):
        return Thinking(replace(checkpoint, config=SimpleNamespace(model_type=model_type)), encode)

    with mock.patch("fastlook._prompt.builder.Thinking", thinking):
        return fastlook.load(folder, device="cpu", dtype="float32", draft=draft)


def scripted(model, token_ids, prompt="Hi", **options):
    """The stream of a model that is made to write these tokens."""
    options = {"max_tokens": len(token_ids), **options}
    return Stream(model._starter(prompt, None, options, streams=True, trace=Trace(token_ids)))
