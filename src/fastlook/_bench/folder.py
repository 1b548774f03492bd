"""A preset as a checkpoint folder with no weights. Plain JSON, so that writing it imports nothing heavy."""

import json
import re
import string
from collections.abc import Iterator
from itertools import chain, count, product
from pathlib import Path
from typing import Any

from fastlook._bench.presets import Preset
from fastlook._bench.workload import FOLLOW_UP, QUESTION
from fastlook._prompt.detokenizer import byte_alphabet

_SPACE = "Ġ"  # a space, in the byte alphabet
_TEMPLATE_WORDS = "INST [/ USER ASSISTANT User Assistant user assistant model system You are a helpful"


def saved_config(preset: Preset) -> dict[str, Any]:
    # With no version, transformers takes a large tokenizer for an old Mistral one, and warns.
    return preset.config | {"dtype": "bfloat16", "transformers_version": "5.0.0"}


def write_folder(preset: Preset, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chat_template.jinja").write_text(preset.template, encoding="utf-8")
    roles = {
        f"{role}_id": preset.special_tokens[token]
        for role, token in preset.token_roles.items()
        if role[:3] in ("bos", "eos", "pad")
    }
    processor = {"processor_class": preset.processor_config["processor_class"]}
    for name, content in {
        "config": saved_config(preset),
        "generation_config": roles,
        "preprocessor_config": preset.image_config | processor,
        "processor_config": preset.processor_config,
        "tokenizer_config": {"tokenizer_class": "TokenizersBackend", **preset.token_roles},
        "tokenizer": _tokenizer(preset),
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


def _tokenizer(preset: Preset) -> dict[str, Any]:
    """Byte-level BPE that fills the model's vocabulary, so it loads and masks as slowly as a real one."""
    words = re.findall(r"[^\s,.]+", f"{_TEMPLATE_WORDS} {QUESTION} {FOLLOW_UP}")
    # One token for each word of the job, as in a trained vocabulary; then every short run of letters.
    spelled = (
        (word[:at], word[at]) for word in (*(_SPACE + x for x in words), *words) for at in range(1, len(word))
    )
    tokens = dict.fromkeys(byte_alphabet())
    taken = set(preset.special_tokens.values())
    free_ids = [i for i in range(preset.text_config["vocab_size"]) if i not in taken]
    merges: dict[tuple[str, str], None] = {}
    for merge in chain(spelled, _letter_merges()):
        if len(tokens) >= len(free_ids):
            break
        merges[merge] = tokens["".join(merge)] = None

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": token, "special": True, **flags}
            for token, token_id in preset.special_tokens.items()
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": _bos_first(preset) if preset.adds_bos else None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": dict(zip(tokens, free_ids, strict=True)) | preset.special_tokens,
            "merges": list(merges),
        },
    }


def _letter_merges() -> Iterator[tuple[str, str]]:
    letters = string.ascii_lowercase
    for length in count():
        for first, *middle, last in product(_SPACE + letters + letters.upper(), *[letters] * (length + 1)):
            yield first + "".join(middle), last


def _bos_first(preset: Preset) -> dict[str, Any]:
    bos = preset.token_roles["bos_token"]
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {bos: {"id": bos, "ids": [preset.special_tokens[bos]], "tokens": [bos]}},
    }
