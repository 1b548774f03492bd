"""The lowest-latency way to run a vision-language model on one GPU.

The names in `__all__` and `fastlook.compat` are the public API. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastlook._errors import (
    FastlookError,
    FastlookWarning,
    GenerationError,
    InputError,
    LimitError,
    LoadError,
)
from fastlook._limits import Limits

if TYPE_CHECKING:
    from fastlook import compat as compat
    from fastlook._dropin.from_transformers import from_transformers
    from fastlook._engine.answer import Answer, Piece, Stats, Timings, TokenLogprob
    from fastlook._engine.model import Model
    from fastlook._engine.streams import AsyncStream, Stream
    from fastlook._load import load
    from fastlook._media.reader import read_image, read_pages
    from fastlook._runtime.graph_runner import GraphRunner

__version__ = "0.1.0"

__all__ = [
    "Answer",
    "AsyncStream",
    "FastlookError",
    "FastlookWarning",
    "GenerationError",
    "GraphRunner",
    "InputError",
    "LimitError",
    "Limits",
    "LoadError",
    "Model",
    "Piece",
    "Stats",
    "Stream",
    "Timings",
    "TokenLogprob",
    "from_transformers",
    "load",
    "read_image",
    "read_pages",
]

# Imported on first use, so that `fastlook --help` does not wait for torch.
_HOMES = {
    "Answer": "_engine.answer",
    "AsyncStream": "_engine.streams",
    "GraphRunner": "_runtime.graph_runner",
    "Model": "_engine.model",
    "Piece": "_engine.answer",
    "Stats": "_engine.answer",
    "Stream": "_engine.streams",
    "Timings": "_engine.answer",
    "TokenLogprob": "_engine.answer",
    "from_transformers": "_dropin.from_transformers",
    "load": "_load",
    "read_image": "_media.reader",
    "read_pages": "_media.reader",
}


def __getattr__(name: str) -> Any:
    if name == "compat":
        return import_module("fastlook.compat")
    if name not in _HOMES:
        raise AttributeError(f"module 'fastlook' has no attribute {name!r}")
    return getattr(import_module(f"fastlook.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
