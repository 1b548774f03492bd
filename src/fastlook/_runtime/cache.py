"""Each block's pages, and the tables of each running sequence's. Blocks of a cache group grow together."""

import math
from itertools import groupby
from operator import itemgetter, mul

import numpy as np
import torch
from torch import Tensor

from fastlook._kernels.virtual_memory import VirtualBuffer, has_virtual_memory
from fastlook._models.decoder import DecoderConfig
from fastlook._models.layers.cache_specs import CacheSpec
from fastlook._ops.reference import Ops
from fastlook._ops.types import PAGE_SIZE
from fastlook._runtime.memory import MemoryPlan, release_unused
from fastlook._runtime.sequence import Sequence
from fastlook._scheduling.scheduler import PageCopy

TableUpdate = tuple[int, int, int, list[int]]  # a group, a row of its table, a place in it, and pages


class Cache:
    def __init__(self, config: DecoderConfig, plan: MemoryPlan, ops: Ops) -> None:
        self._ops, self._specs, own = ops, config.caches, range(config.caching_blocks)
        self._groups = [config.reaches.index(spec.reach) for spec in self._specs]
        owners = {self._specs[index]: index for index in own}
        shared = [owners[block.mixer.cache] for block in config.blocks[len(own) :]]
        self._order = [*own, *shared, *range(len(own), len(self._specs))]
        self._bytes = [
            math.prod(spec.page_shape) * (spec.dtype or ops.dtype).itemsize for spec in self._specs
        ]
        self.pages, self.page_bytes = list(plan.first_pages), config.page_bytes(ops.dtype.itemsize)
        self.claimed = [0] * len(self.pages)  # what each group no longer lends of its share
        self._most_bytes = sum(map(mul, plan.max_pages, self.page_bytes))
        # Whether a resize changes its addresses.
        self.moves = (
            plan.first_pages == plan.max_pages or ops.copies_caches or not has_virtual_memory(ops.device)
        )
        self._buffers: list[VirtualBuffer] = []
        self._layers: list[Tensor] = []
        for spec, size, group in zip(self._specs, self._bytes, self._groups, strict=True):
            if self.moves:
                self._layers.append(self._allocate(self.pages[group], spec))
            else:
                self._buffers.append(buffer := VirtualBuffer(self.most_pages(group) * size, ops.device))
                buffer.resize(self.pages[group] * size)
                self._layers.append(
                    torch.as_tensor(buffer, device=ops.device)
                    .view(spec.dtype or ops.dtype)
                    .view(-1, *spec.page_shape)
                )
        table_shape = (len(self.pages), plan.max_running, -(-(plan.context + plan.lookahead) // PAGE_SIZE))
        self.page_tables = torch.zeros(table_shape, dtype=torch.int32, device=ops.device)
        self._recorded: dict[tuple[int, int], tuple[list[int], int]] = {}

    @property
    def layers(self) -> list[Tensor]:
        """By block, and then those of a draft head."""
        return [self._layers[index] for index in self._order]

    def most_pages(self, group: int) -> int:
        """With the other groups as they are, or at what they have claimed."""
        own = max(self.pages[group], self.claimed[group])
        return own + self._unclaimed_bytes // self.page_bytes[group]

    @property
    def is_overdrawn(self) -> bool:
        """Whether a group has claimed what another has borrowed."""
        return self._unclaimed_bytes < 0

    @property
    def _unclaimed_bytes(self) -> int:
        return self._most_bytes - sum(map(mul, map(max, self.pages, self.claimed), self.page_bytes))

    def resize(self, group: int, pages: int) -> None:
        """If memory runs out, it stays as it was."""
        if pages < self.pages[group]:
            self.page_tables.zero_()  # or old rows would point past its end
            self._recorded.clear()
            if self.page_tables.is_cuda:
                torch.cuda.current_stream(self._ops.device).synchronize()
        try:
            self._resize(group, pages)
            self.pages[group] = pages
        finally:
            self._resize(group, self.pages[group])

    def new_pages(self, sequence: Sequence) -> list[TableUpdate]:
        """What its rows of the tables lack. A list of pages grows, or is replaced whole."""
        updates = []
        for group, pages in enumerate(sequence.pages):
            recorded, count = self._recorded.get((group, sequence.table), (None, 0))
            if (start := count if recorded is pages else 0) < len(pages):
                updates.append((group, sequence.table, start, pages[start:]))
                self._recorded[group, sequence.table] = pages, len(pages)
        return updates

    def record_pages(self, updates: list[TableUpdate]) -> None:
        # Attention reads the tables early, but only after a copy or a graph's start, which wait for this.
        for group, table, start, pages in updates:
            self._ops.write(
                np.array(pages, np.int32), self.page_tables[group, table, start : start + len(pages)]
            )

    def copy_pages(self, copies: list[PageCopy]) -> None:
        """In order, since a page that has been copied may be the next one to be written."""
        for (group, source), alike in groupby(sorted(copies, key=itemgetter(0)), itemgetter(0, 1)):
            targets = self._ops.upload(np.array([target for *_, target in alike], np.int64))
            for layer, own in zip(self._layers, self._groups, strict=True):
                if own == group:
                    layer[targets] = layer[source].clone()

    def _allocate(self, pages: int, spec: CacheSpec) -> Tensor:
        return torch.empty(
            pages, *spec.page_shape, dtype=spec.dtype or self._ops.dtype, device=self._ops.device
        )

    def _resize(self, group: int, pages: int) -> None:
        """Layers that move do so one at a time, so only one is ever held twice."""
        for index in (index for index, own in enumerate(self._groups) if own == group):
            if not self.moves:
                self._buffers[index].resize(pages * self._bytes[index])
            elif len(self._layers[index]) != pages:
                moved, kept = self._allocate(pages, self._specs[index]), min(pages, self.pages[group])
                moved[:kept] = self._layers[index][:kept]
                self._layers[index] = moved
                release_unused(self._ops.device)
