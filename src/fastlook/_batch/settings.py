"""What a job's answers depend on, in the form that each line of its results records."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastlook._batch.lines import encode_json, parse_json
from fastlook._engine.options import CHECKPOINT_PARTS, DEFAULT_MODEL, Options, flag_name

CHECKPOINT_OPTIONS = ("model", *CHECKPOINT_PARTS)

# These may change when a job is resumed.
_ABOUT_THE_MACHINE = (
    "device",
    "context",
    "max_memory",
    "limits",
    "draft",
    "speculate",
    "tensor_parallel",
    "compile",
)
# These may change when unfinished answers are tried again.
_ABOUT_SAMPLING = Options.__annotations__.keys() - {
    "json_schema",
    "regex",
    "choices",
    "raw",
    "tools",
    "labels",
    "adapter",
}
_LONGEST_VALUE = 1000
_CHECKPOINT_ENDINGS = (".safetensors", ".bin", ".pth", ".pt", "config.json", ".jinja")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def describe_settings(
    prompt: str | None, loading: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    given = {"model": DEFAULT_MODEL, **loading, "prompt": prompt, **options}
    return {
        name: _recorded(_identify(value) if name in CHECKPOINT_OPTIONS else value)
        for name, value in given.items()
        if value is not None and name not in _ABOUT_THE_MACHINE
    }


def first_difference(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """In words, or None if there is none."""
    for name in {**wanted, **recorded}:
        if recorded.get(name) != wanted.get(name):
            then, now = (repr(each[name]) if name in each else "not set" for each in (recorded, wanted))
            return f"{flag_name(name)} was {then} and is now {now}"
    return None


def without_sampling(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _ABOUT_SAMPLING}


def _recorded(value: Any) -> Any:
    encoded = encode_json(value)
    if len(encoded) > _LONGEST_VALUE:
        return f"sha256:{hashlib.sha256(encoded).hexdigest()}"
    return parse_json(encoded)


def _identify(name: str | os.PathLike[str]) -> str:
    """A hub name as it is. A local checkpoint by content: it may be moved, or trained again in place."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib raises on an unknown ~user)
    if not path.exists():
        return os.fspath(name)
    files = [path]
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.name.endswith(_CHECKPOINT_ENDINGS))
    digest = hashlib.sha256()
    for each in filter(Path.is_file, files):
        size = each.stat().st_size
        digest.update(b"%d\n" % size)
        with each.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"{path.resolve().name}@{digest.hexdigest()[:16]}"
