"""Format 1 of a line of results. docs/batch.md describes it, and later releases must go on reading it."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from fastlook._batch.manifest import is_url
from fastlook._batch.task import Outcome, Task

FORMAT = 1
LINE_START = b'{"image": '

Line = dict[str, Any]

_RESULT_KEYS = frozenset(
    {"image", "page", "prompt", "error", "text", "json", "finish_reason"}
    | {"prompt_tokens", "completion_tokens", "logprobs", "fastlook"}
)


def make_line(task: Task, outcome: Outcome, settings: Mapping[str, Any], folder: Path) -> Line:
    """`folder` holds the results file."""
    about = {"format": FORMAT, "source": _relative_source(task.source, folder), "settings": settings}
    prompt = {"prompt": task.prompt} if task.prompt else {}
    return {"image": task.image, "page": task.page, **prompt, **_renamed(task.columns), **outcome} | {
        "fastlook": about
    }


def format_of(value: Any) -> int | None:
    """The format of a parsed line, or None if it is not a line of results."""
    about = value.get("fastlook") if isinstance(value, dict) else None
    if not isinstance(about, dict) or not isinstance(version := about.get("format"), int):
        return None
    whole = (
        isinstance(value.get("image"), str)
        and isinstance(value.get("page"), int)
        and isinstance(value.get("error", value.get("text")), str)
        and isinstance(about.get("settings"), dict)
        and isinstance(about.get("source"), str)
    )
    return version if whole or version > FORMAT else None


def columns_of(line: Line) -> dict[str, Any]:
    return {name: value for name, value in line.items() if name not in _RESULT_KEYS}


def source_exists(line: Line, folder: Path) -> bool:
    source = line["fastlook"]["source"]
    return bool(source) and os.path.lexists(folder / os.fsdecode(unquote_to_bytes(source)))


def _renamed(columns: Mapping[str, Any]) -> dict[str, Any]:
    renamed: dict[str, Any] = {}
    for name, value in columns.items():
        if name in _RESULT_KEYS:
            while name in columns or name in renamed:
                name = f"input_{name}"
        renamed[name] = value
    return renamed


def _relative_source(source: str, folder: Path) -> str:
    """The same wherever the command is run, however the path is spelled, and after the project is moved."""
    if not source or is_url(source) or "\0" in source:
        return ""
    parent, name = os.path.split(source)
    try:
        return quote(os.fsencode(_relative_folder(parent, folder) / name), safe="/ ")
    except UnicodeEncodeError:  # no file has such a name
        return ""


@functools.lru_cache(maxsize=64)
def _relative_folder(parent: str, folder: Path) -> Path:
    return Path(os.path.relpath(os.path.realpath(parent), folder))
