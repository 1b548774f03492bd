"""Imports transformers' configs and tokenizers without three seconds of work that they do not need.

A few of its modules are run with some of their own imports swapped for equivalents. The swaps last, so
only the command and its workers do this. A release that imports other names gets the real ones, more slowly.
"""

import builtins
import importlib.metadata
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from PIL import Image

_LOCK = threading.Lock()


class _Activations(Mapping[str, Any]):
    """transformers' table of activations, imported on first use."""

    def _table(self) -> Mapping[str, Any]:
        return import_module("transformers.activations").ACT2FN

    def __getitem__(self, name: str) -> Any:
        return self._table()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())


class _Distributions(Mapping[str, list[str]]):
    """`packages_distributions()`, which scans every installed file only for a name that it cannot find."""

    _scan = staticmethod(importlib.metadata.packages_distributions)

    @cached_property
    def _table(self) -> Mapping[str, list[str]]:
        return self._scan()

    def __getitem__(self, package: str) -> list[str]:
        with suppress(importlib.metadata.PackageNotFoundError):
            return [importlib.metadata.distribution(package).name]
        return self._table[package]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


@contextmanager
def _distributions_on_demand() -> Iterator[None]:
    """Older releases ask for the whole table as they are imported, and then for torch's entry."""
    real = importlib.metadata.packages_distributions
    vars(importlib.metadata)["packages_distributions"] = _Distributions
    try:
        yield
    finally:
        importlib.metadata.packages_distributions = real


def import_transformers() -> None:
    with _LOCK:
        with _distributions_on_demand():
            scan = import_module("transformers.utils.import_utils").define_import_structure
        # It reads every model's source twice, since it spells the folder's path in two ways.
        _import_with("transformers.models", define_import_structure=lambda file: scan(Path(file).parent))
        # Llama's config needs this module, which pulls in torchvision and torch._dynamo for
        # an annotation, one of Pillow's enums and a table that few configs consult.
        _import_with(
            "transformers.utils.type_validators",
            VideoMetadataType=object,
            PILImageResampling=Image.Resampling,
            ACT2FN=_Activations(),
        )
        _import_auto_factory()


def _import_auto_factory() -> None:
    """Older releases import all of `generate` for one function, which only remote models call."""
    factory = _import_with("transformers.models.auto.auto_factory", GenerationMixin=None)
    if getattr(factory, "GenerationMixin", object) is not None:
        return
    add_mixin = factory.add_generation_mixin_to_remote_model

    def import_then_add(model_class: type) -> type:
        factory.GenerationMixin = import_module("transformers.generation").GenerationMixin
        return add_mixin(model_class)

    factory.add_generation_mixin_to_remote_model = import_then_add


def _import_with(name: str, **swaps: Any) -> Any:
    """Imports a module, answering its `from ... import` of these names without importing their homes.

    Returns None if it was imported already.
    """
    spec = None if name in sys.modules else find_spec(name)
    if spec is None or spec.loader is None:
        return None

    def swapping(home: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
        if names and all(wanted in swaps for wanted in names):
            return SimpleNamespace(**swaps)
        return builtins.__import__(home, scope, local, names, level)

    module = module_from_spec(spec)
    own_builtins = vars(module)["__builtins__"] = {**vars(builtins), "__import__": swapping}
    spec.loader.exec_module(module)
    own_builtins["__import__"] = builtins.__import__  # imports inside its functions get the real things
    # A lazy package has put another object in its own place by now.
    parent, _, child = name.rpartition(".")
    setattr(sys.modules[parent], child, sys.modules.setdefault(name, module))
    return module
