"""Encodes media a slice at a time, so that running answers go on, and keeps features while there is room."""

from collections import OrderedDict
from contextlib import suppress

import torch
from torch import Tensor

from fastlook._models.family import Encoder, Sliced
from fastlook._ops.reference import Ops
from fastlook._prompt.prompt import MediaItem
from fastlook._runtime.memory import MemoryPlan
from fastlook._runtime.sequence import Sequence


class MediaEncoder:
    def __init__(self, encode: Encoder, ops: Ops, depth: int, width: int, plan: MemoryPlan) -> None:
        self.hits = self.misses = 0
        self.encode = encode
        self._ops, self._depth, self._width, self._plan = ops, depth, width, plan
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()  # longest unused first
        self._keys: set[bytes] = set()  # of the work in progress
        self._work = self._encode([])

    def advance(self, wanted: list[tuple[Sequence, MediaItem]], budget: int) -> None:
        """Spends one step's budget. A sequence gets its item's features once ready, or a `failure`."""
        missing = {item.key: item for _, item in wanted if item.key not in self._kept}
        for sequence, item in wanted:
            if item.key in self._kept:
                self.hits += 1
                self._kept.move_to_end(item.key)
                sequence.features[item.key] = self._kept[item.key]
        if self._keys.isdisjoint(missing):  # work that nobody waits for is dropped
            self._keys, self._work = set(missing), self._encode(list(missing.values()))
            self.misses += len(missing)
        try:
            spent = 0.0
            while spent < budget + 0.001:  # or rounding would hold back finished features for a step
                spent += next(self._work)
        except StopIteration as end:
            self._keys = set()
            for sequence, item in wanted:
                if isinstance(result := end.value.get(item.key), Tensor):
                    sequence.features[item.key] = result
                elif result:
                    sequence.failure = result

    def clear(self) -> None:
        self._kept.clear()

    def _encode(self, items: list[MediaItem]) -> Sliced[dict[bytes, Tensor | Exception]]:
        results: dict[bytes, Tensor | Exception] = {}
        if len(items) > 1 and self._ops.batches_pictures:
            with suppress(Exception):  # one at a time, only the item at fault fails
                return dict((yield from self._encode_together(items)))
        for item in items:
            try:
                results |= yield from self._encode_together([item])
            except Exception as error:
                results[item.key] = error
        return results

    def _encode_together(self, items: list[MediaItem]) -> Sliced[dict[bytes, Tensor]]:
        # Allocated before the tower's temporaries, so that they do not end up in the middle of free memory.
        shapes = ((self._depth, item.plan.tokens, self._width) for item in items)
        homes = [torch.empty(shape, dtype=self._ops.dtype, device=self._ops.device) for shape in shapes]
        encoded = yield from self.encode([(item.data, item.plan) for item in items])
        done = {item.key: home.copy_(each) for item, home, each in zip(items, homes, encoded, strict=True)}
        self._kept |= done
        size = sum(kept.nbytes for kept in self._kept.values())
        while size > self._plan.feature_bytes:
            size -= self._kept.popitem(last=False)[1].nbytes
        return done
