"""Loads a model as `fastlook.load` does, and times the part that goes on its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fastlook._bench.presets import PRESETS
from fastlook._bench.random_nf4 import NF4, RandomNf4Source
from fastlook._bench.random_weights import RandomAdapter, RandomSource
from fastlook._bench.settings import Settings
from fastlook._bench.stopwatch import Stopwatch
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.weights import WeightSource
from fastlook._engine.devices import choose_device, starting_meanwhile
from fastlook._engine.model import Model, load_checkpoint
from fastlook._engine.options import CHECKPOINT_PARTS, take_parts
from fastlook._errors import InputError
from fastlook._models.drafts.registry import describe_head
from fastlook._quant.weight import Quantizer, Weight

_OPENED_WITH = ("model", *CHECKPOINT_PARTS)


def open_as_load_does(location: str | Path, settings: Settings) -> Checkpoint:
    with starting_meanwhile(settings.loading.get("device")):
        return open_checkpoint(location, **take_parts(dict(settings.loading)))


def load_timed(checkpoint: Checkpoint, settings: Settings, weights_time: Stopwatch) -> Model:
    """`weights_time` runs while weights are made, read or quantized, and at no other time."""
    options = {name: value for name, value in settings.loading.items() if name not in _OPENED_WITH}
    if getattr(checkpoint.config, "vision_config", None) is None:
        raise InputError(
            f"{checkpoint.name} reads only text, and the benchmark asks about an image.", "model"
        )
    source = RandomSource(checkpoint.config.model_type) if settings.draws_weights else checkpoint.weights
    if settings.draws_weights and options.get("quantize") == "nf4" and not options.get("group_size"):
        del options["quantize"]
        checkpoint, source = replace(checkpoint, scheme=NF4), RandomNf4Source(checkpoint.config.model_type)
    checkpoint = replace(
        checkpoint, name=settings.preset or checkpoint.name, weights=_TimedSource(source, weights_time)
    )
    if settings.preset and (head := PRESETS[settings.preset].drafters.get(options.get("draft", ""))):
        random = _TimedSource(RandomSource(checkpoint.config.model_type), weights_time)
        options["draft"] = partial(describe_head, options["draft"], random, head)
    if settings.adapters:
        device, names = (
            choose_device(options.get("device")),
            map("adapter-{}".format, range(settings.adapters)),
        )
        options["adapters"] = {name: RandomAdapter(name, device) for name in names}
    return load_checkpoint(checkpoint, **options)


class _TimedSource(WeightSource):
    def __init__(self, source: WeightSource, stopwatch: Stopwatch) -> None:
        self._source = source
        self._stopwatch = stopwatch

    def has(self, name: str) -> bool:
        with self._stopwatch.running():
            return self._source.has(name)

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        with _device_time(self._stopwatch, device):
            return self._source.tensor(name, shape, device, dtype)

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        with _device_time(self._stopwatch, device):
            return self._source.matrix(name, shape, device, dtype)

    def pinned(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        with _device_time(self._stopwatch, device):
            return self._source.pinned(name, shape, device, dtype)

    def quantize(self, matrix: Tensor, quantizer: Quantizer) -> Weight:
        with _device_time(self._stopwatch, matrix.device):
            return quantizer(matrix)


@contextmanager
def _device_time(stopwatch: Stopwatch, device: torch.device) -> Iterator[None]:
    """Work that was queued earlier stays out of the time, and work that is queued inside counts."""
    _wait_for(device)
    with stopwatch.running():
        yield
        _wait_for(device)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
