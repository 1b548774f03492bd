"""Finds the head that a `draft=` names."""

from os import PathLike
from typing import Any

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.files import locate
from fastlook._checkpoint.metadata import read_config
from fastlook._checkpoint.quantized import unpack
from fastlook._checkpoint.shards import FileSource
from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError
from fastlook._models.drafts.assistant import AssistantHead
from fastlook._models.drafts.dflash import DFlashHead
from fastlook._models.drafts.eagle3 import Eagle3Head
from fastlook._models.drafts.head import DraftHead
from fastlook._models.drafts.mtp import MultiTokenHead
from fastlook._models.family import Family


def find_head(draft: str | PathLike[str], checkpoint: Checkpoint, family: Family) -> DraftHead | None:
    """None for a draft that is no head."""
    if draft in ("ngram", "int4"):
        return None
    if draft == "mtp":
        if head := MultiTokenHead.find(checkpoint, family):
            return head
        raise LoadError(
            f"{checkpoint.name} holds no multi-token head. Those of Qwen3.5 and GLM-OCR have one, but "
            'fine-tunes often drop it. Use draft="ngram", or name a drafter.'
        )
    files = locate(draft, needs_tokenizer=False)
    raw = read_config(files)
    if not _kind_of(raw):
        return None
    return describe_head(files.name, unpack(FileSource(files), raw, files.folder)[0], raw, family)


def describe_head(name: str, source: WeightSource, raw: dict[str, Any], family: Family) -> DraftHead:
    try:
        return _kind_of(raw)(name, source, raw, family)
    except (AttributeError, KeyError, TypeError) as error:
        raise LoadError(
            f"config.json of the drafter {name} lacks a setting, or has a wrong one ({error!r})."
        ) from error


def _kind_of(raw: dict[str, Any]) -> Any:
    if "dflash_config" in raw:
        return DFlashHead
    if (
        "eagle3" in f"{raw.get('architectures')} {raw.get('speculators_model_type')}".lower()
        or "draft_vocab_size" in raw
    ):
        return Eagle3Head
    return (
        AssistantHead if raw.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant") else None
    )
