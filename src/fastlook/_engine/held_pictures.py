"""Bounds the memory of requests' pictures, which must be kept in case a preempted answer starts again."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakSet

import torch

from fastlook._models.family import Vision
from fastlook._ops.reference import Ops
from fastlook._prompt.prompt import MediaItem, Prompt
from fastlook._runtime.sequence import Sequence

_MOST_UNSHRUNK_BYTES = 128 * 2**20
_MOST_WAITING_BYTES = 256 * 2**20
_SMALL_BYTES = 3 * 2**20
_PATCH_BYTES = 3 * 16 * 16


class HeldPictures:
    """Thread-safe. With no `vision`, nothing is shrunk."""

    def __init__(self, vision: Vision | None) -> None:
        self._vision, self._host = vision, Ops(torch.device("cpu"), torch.float32)
        self._lock = threading.Lock()
        self._unshrunk, self._waiting = WeakSet[MediaItem](), WeakSet[Sequence]()

    def shrink(self, prompt: Prompt) -> Prompt:
        """A few large pictures stay whole, since a GPU resizes far faster. The features are the same."""
        return replace(prompt, media=tuple(map(self._shrunk, prompt.media)))

    def add(self, sequence: Sequence) -> None:
        if sequence.media:
            with self._lock:
                self._waiting.add(sequence)

    def is_full(self) -> bool:
        """Only requests with no token yet count: the KV cache bounds the others."""
        with self._lock:
            self._waiting -= {each for each in self._waiting if each.generated or each.finished}
            return held_bytes([item for each in self._waiting for item in each.media]) >= _MOST_WAITING_BYTES

    def _shrunk(self, item: MediaItem) -> MediaItem:
        is_large = item.data.ndim == 3 and item.data.nbytes > max(2 * item.cost * _PATCH_BYTES, _SMALL_BYTES)
        if not (self._vision and is_large):
            return item
        with self._lock:
            if held_bytes([item, *self._unshrunk]) <= _MOST_UNSHRUNK_BYTES:
                self._unshrunk.add(item)
                return item
        pixels = self._vision.shrink(self._host, self._host.place_pixels(item.data), item.plan)
        return replace(item, data=pixels.contiguous().numpy())


def held_bytes(items: Iterable[MediaItem]) -> int:
    """Requests about one picture may share its pixels."""
    return sum({id(item.data): item.data.nbytes for item in items}.values())
