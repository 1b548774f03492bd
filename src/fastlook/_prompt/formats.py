"""A JSON schema, a regex or a list of choices, checked and written as llguidance's source text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastlook._errors import InputError, LimitError
from fastlook._limits import Limits
from fastlook._prompt.schemas import unwrapped

_MOST_REGEX_CHARACTERS = 2**14  # compiling one can take memory in the square of its length


def source_of(param: str, value: object, limits: Limits) -> str:
    source = _SOURCES[param](value)
    try:
        size = len(source.encode())
    except UnicodeEncodeError:
        raise InputError(f"{param} is not valid Unicode: it has half of a surrogate pair.", param) from None
    if size > limits.max_schema_bytes:
        raise LimitError(
            f"{param} takes {size:,} bytes, and Limits.max_schema_bytes allows {limits.max_schema_bytes:,}.",
            param,
        )
    if (
        size > _MOST_REGEX_CHARACTERS
        and (length := _regex_characters(param, source)) > _MOST_REGEX_CHARACTERS
    ):
        raise LimitError(
            f"{param} has {length:,} characters of regular expressions, and may have "
            f"{_MOST_REGEX_CHARACTERS:,}. Shorten them, or list fixed answers as choices or an enum.",
            param,
        )
    return source


def _regex_characters(param: str, source: str) -> int:
    if param != "json_schema":
        return len(source) if param == "regex" else 0
    patterns: list[str] = []

    def collect(node: dict[str, Any]) -> dict[str, Any]:
        if isinstance(node.get("pattern"), str):
            patterns.append(node["pattern"])
        if isinstance(node.get("patternProperties"), dict):
            patterns.extend(node["patternProperties"])
        return node

    json.loads(source, object_hook=collect)
    return sum(map(len, patterns))


def _schema_source(schema: Any) -> str:
    try:
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if isinstance(schema, Mapping):
            # x-guidance would let a schema switch free whitespace back on.
            plain = {key: value for key, value in unwrapped(dict(schema)).items() if key != "x-guidance"}
            return json.dumps(plain, ensure_ascii=False, allow_nan=False)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"json_schema cannot be written as JSON: {error}", "json_schema") from None
    raise InputError(
        f"json_schema must be a dict or a Pydantic class, not {type(schema).__name__}.", "json_schema"
    )


def _regex_source(regex: object) -> str:
    if not isinstance(regex, str):
        raise InputError(f"regex must be a string, not {type(regex).__name__}.", "regex")
    return regex


def _choices_source(choices: object) -> str:
    is_list = isinstance(choices, Sequence) and not isinstance(choices, str)
    texts = list(choices) if is_list else []  # type: ignore[call-overload]
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise InputError("choices must be a list of one or more strings, none of them empty.", "choices")
    return " | ".join(json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") for text in texts)


_SOURCES = {"json_schema": _schema_source, "regex": _regex_source, "choices": _choices_source}
