"""A task, and its line of results in format 1, which later releases must go on reading."""

import functools
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from fastlook._media.encoded import is_url

FORMAT = 1
LINE_START = b'{"image": '
CUT_JSON = "The JSON was cut off"  # how that error begins

Line = dict[str, Any]
Outcome = dict[str, Any]  # "error", or the fields of an answer

_RESULT_KEYS = frozenset(
    {"image", "page", "prompt", "error", "text", "json", "finish_reason"}
    | {"prompt_tokens", "completion_tokens", "logprobs", "fastlook"}
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_BREAK_OR_CONTROL = re.compile("[\x7f-\x9f\u2028\u2029]")


class Cell(NamedTuple):
    """Where a Parquet file holds an image's bytes."""

    file: str
    column: str
    row: int
    item: int  # in a list of images


class Part(NamedTuple):
    name: str
    source: str | Cell
    pages: int = 1


@dataclass(frozen=True)
class Task:
    """One image, page or document with one prompt, which becomes one line of the results."""

    image: str  # as the user wrote it, or as it was found
    source: str  # an absolute path or a URL; empty for a manifest row that names no image
    page: int = 1
    pages: int = 1
    row: int = 0  # its line in a manifest
    prompt: str | None = None  # a manifest row's own
    columns: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # known before any model is loaded
    parts: tuple[Part, ...] = ()  # what to read, unless that is just `source`
    is_whole: bool = False  # asks about every page of every part at once

    @property
    def is_embedded(self) -> bool:
        return any(isinstance(part.source, Cell) for part in self.parts)


def make_line(
    task: Task,
    outcome: Outcome,
    settings: Mapping[str, Any],
    folder: Path,
    first_settings: Mapping[str, Any] | None = None,
) -> Line:
    """`folder` holds the results file."""
    about: dict[str, Any] = {"format": FORMAT, "source": source_of(task, folder), "settings": settings}
    if first_settings:
        about["first_settings"] = first_settings
    if len(task.parts) > 1 or task.is_embedded:  # `source` alone does not tell such tasks apart
        about["parts"] = [[name, at.row] if isinstance(at, Cell) else name for name, at, _ in task.parts]
    if "reasoning" in outcome:  # not among `_RESULT_KEYS`, since older files may have a column of that name
        about["displaced"] = {name: value for name, value in task.columns.items() if name == "reasoning"}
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


def ending_of(line: Line) -> str:
    """Its `finish_reason`, or else "error" for a failure."""
    return "error" if "error" in line else str(line.get("finish_reason", "stop"))


def is_unfinished(line: Line) -> bool:
    return ending_of(line) in ("length", "repetition") or line.get("error", "").startswith(CUT_JSON)


def columns_of(line: Line) -> dict[str, Any]:
    columns = {name: value for name, value in line.items() if name not in _RESULT_KEYS}
    if isinstance(displaced := line["fastlook"].get("displaced"), dict):
        columns.pop("reasoning", None)
        columns |= displaced
    return columns


def source_exists(line: Line, folder: Path) -> bool:
    source = line["fastlook"]["source"]
    return bool(source) and os.path.lexists(folder / os.fsdecode(unquote_to_bytes(source)))


def parse_json(text: str | bytes) -> Any:
    """NaN and infinities, which JSON cannot hold, become null. Raises ValueError."""
    try:
        return json.loads(text, parse_constant=lambda _: None, parse_float=_finite)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at character {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def encode_json(value: Any, *, sort_keys: bool = False) -> bytes:
    r"""One line that every reader accepts. Bytes that are not UTF-8 are spelled out, as in caf\xe9.jpg."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=sort_keys)
    text = _BREAK_OR_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return _SURROGATE.sub(_spell_out, text).encode()


def _finite(literal: str) -> float | None:
    return number if math.isfinite(number := float(literal)) else None


def _spell_out(found: re.Match[str]) -> str:
    code = ord(found[0])
    return f"\\\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\\\u{code:04x}"


def _renamed(columns: Mapping[str, Any]) -> dict[str, Any]:
    renamed: dict[str, Any] = {}
    for name, value in columns.items():
        if name in _RESULT_KEYS:
            while name in columns or name in renamed:
                name = f"input_{name}"
        renamed[name] = value
    return renamed


def source_of(task: Task, folder: Path) -> str:
    """The same wherever the command is run, however the path is spelled, and after the project is moved."""
    if not (source := task.source) or is_url(source) or "\0" in source:
        return ""
    parent, name = os.path.split(source)
    try:
        return quote(os.fsencode(_relative_folder(parent, folder) / name), safe="/ ")
    except UnicodeEncodeError:  # no file has such a name
        return ""


@functools.lru_cache(maxsize=64)
def _relative_folder(parent: str, folder: Path) -> Path:
    return Path(os.path.relpath(os.path.realpath(parent), folder))
