"""Configs, tokenizers and chat templates, parsed by transformers with none of its model code."""

import copy
import logging
import reprlib
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastlook import _process
from fastlook._checkpoint.files import VOCABULARY_FILES, Files
from fastlook._checkpoint.quick_import import import_transformers
from fastlook._errors import FastlookWarning, LoadError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast


def read_config(files: Files) -> dict[str, Any]:
    if files.has("config.json"):
        return files.json("config.json")
    if files.has("adapter_config.json"):
        base = files.json("adapter_config.json").get("base_model_name_or_path") or "its base model"
        raise LoadError(f"{files.name} is an adapter. Load {base}, and pass this one as `adapter`.")
    raise LoadError(f"{files.name} has no config.json. fastlook reads checkpoints in transformers' format.")


def parse_config(raw: Mapping[str, Any], name: str) -> "PreTrainedConfig":
    """Fills in defaults and renames old keys. `auto_map` is never followed."""
    if _process.is_ours:
        import_transformers()
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    kind = raw.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise LoadError(
            f"{name} has model_type {kind!r}, which is not supported, and fastlook runs no code from a "
            "checkpoint. See docs/models.md for the models that work."
        )
    # Some releases warn of token ids in default configs that they build along the way, or of a key they read.
    logs = [logging.getLogger(f"transformers.{part}_utils") for part in ("configuration", "modeling_rope")]
    for log in logs:
        log.addFilter(_is_no_false_alarm)
    try:
        return CONFIG_MAPPING[kind].from_dict(copy.deepcopy(dict(raw)))
    except Exception as error:  # validators raise errors of many types
        raise LoadError(f"config.json of {name} is not valid: {_one_line(error)}") from error
    finally:
        for log in logs:
            log.removeFilter(_is_no_false_alarm)


def read_tokenizer(files: Files, config: "PreTrainedConfig") -> "PreTrainedTokenizerFast":
    from transformers.models.auto.tokenization_auto import AutoTokenizer

    # Given no vocabulary, transformers builds an empty tokenizer and says nothing.
    if not any(map(files.has, VOCABULARY_FILES)):
        raise LoadError(
            f"{files.name} has no tokenizer.json or tokenizer.model. Copy its base model's there."
        )
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            files.folder, config=config, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # tokenizers raises a bare Exception
        raise LoadError(f"The tokenizer of {files.name} cannot be read: {_one_line(error)}") from error
    if not tokenizer.is_fast:
        raise LoadError(f"{files.name} needs a tokenizer.json: {type(tokenizer).__name__} is not supported.")
    return tokenizer


def read_processor(files: Files) -> tuple[dict[str, Any], dict[str, Any]]:
    """The image processor's settings and the processor's own. transformers 5 saves the one in the other."""
    processor = files.json("processor_config.json")
    if video := files.json("video_preprocessor_config.json"):
        processor.setdefault("video_processor", video)
    return processor.pop("image_processor", None) or files.json("preprocessor_config.json"), processor


def read_template(files: Files, tokenizer: "PreTrainedTokenizerFast") -> str | None:
    """The processor's template comes first: a vision model's tokenizer often keeps a text-only one."""
    template = (
        files.json("processor_config.json").get("chat_template")
        or files.json("chat_template.json").get("chat_template")
        or (files.has("chat_template.jinja") and files.text("chat_template.jinja"))
        or tokenizer.chat_template
    )
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    return template or None


def warn_of_ignored(where: str, settings: Mapping[str, Any], oracle: str = "transformers'") -> None:
    if settings:
        named = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in settings.items())
        warnings.warn(
            f"{where} sets {named}, which fastlook does not follow, so answers may differ from {oracle}.",
            FastlookWarning,
            stacklevel=2,
        )


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in ("within the vocabulary", "{'mrope_section'}"))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
