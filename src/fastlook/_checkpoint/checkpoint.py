"""An opened checkpoint, and the files that describe one."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fastlook._checkpoint.generation import generation_config
from fastlook._checkpoint.weights import WeightSource

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

    from fastlook._quant.scheme import Scheme


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model in transformers' layout, whatever layout its files have."""

    name: str
    config: "PreTrainedConfig"
    image_config: dict[str, Any]  # the image processor's settings as saved
    processor_config: dict[str, Any]
    tokenizer: "PreTrainedTokenizerFast"
    chat_template: str | None
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # keys of `Options`, and `suppress_tokens`
    dtype: torch.dtype | None  # as stored
    scheme: "Scheme | None"  # how the decoder is stored
    weights: WeightSource
    pooling_files: dict[str, str] = field(default_factory=dict)  # the text of sentence-transformers' settings


def save_metadata(checkpoint: Checkpoint, folder: Path) -> None:
    """Writes everything but the weights, so that the folder opens by itself once they are added."""
    folder.mkdir(parents=True, exist_ok=True)
    config = copy.deepcopy(checkpoint.config)
    if getattr(config, "tie_word_embeddings", False) and checkpoint.weights.has_own_head():
        config.tie_word_embeddings = False
    (folder / "config.json").write_text(config.to_json_string(), encoding="utf-8")
    tokenizer = copy.copy(checkpoint.tokenizer)
    tokenizer.chat_template = checkpoint.chat_template
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # for a full disk, tokenizers raises a bare Exception
        raise OSError(str(error)) from error
    for file, content in {
        "generation_config.json": generation_config(checkpoint.eos_token_ids, checkpoint.sampling_defaults),
        "preprocessor_config.json": checkpoint.image_config,
        "processor_config.json": checkpoint.processor_config,
    }.items():
        if content:
            (folder / file).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    for file, text in checkpoint.pooling_files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(text, encoding="utf-8")
