"""The paged keys and values, and the table of each running sequence's pages."""

import time

import numpy as np
import torch

from fastlook._models.decoder_config import DecoderConfig
from fastlook._ops.reference import Ops
from fastlook._ops.types import PAGE_SIZE
from fastlook._runtime.memory import MemoryPlan, release_unused
from fastlook._scheduling.scheduler import Sequence

_RETRY_S = 30  # after a failure to grow; each attempt drops the graphs


class KVCache:
    def __init__(self, config: DecoderConfig, plan: MemoryPlan, ops: Ops) -> None:
        self._ops = ops
        self._page_shape = (2, config.kv_heads, PAGE_SIZE, config.head_dim)
        self._max_pages = plan.max_pages
        self._retry_at = 0.0
        self.pages = plan.first_pages
        self.layers = [self._allocate(self.pages) for _ in range(config.layers)]
        table_shape = (plan.max_running, -(-plan.context // PAGE_SIZE))
        self.page_table = torch.zeros(table_shape, dtype=torch.int32, device=ops.device)
        self._uploaded: list[tuple[list[int] | None, int]] = [(None, 0)] * plan.max_running

    @property
    def can_grow(self) -> bool:
        return self.pages < self._max_pages and time.monotonic() >= self._retry_at

    def grow(self, wanted: int) -> None:
        """At least doubles, within the plan. Layers move one at a time, so only one is ever held twice."""
        pages = min(max(wanted, 2 * self.pages), self._max_pages)
        try:
            self._resize(pages)
            self.pages = pages
        except torch.OutOfMemoryError:  # another program has taken what the plan counted on
            self._retry_at = time.monotonic() + _RETRY_S
        self._resize(self.pages)

    def record_pages(self, sequence: Sequence) -> None:
        """Brings a sequence's row of the table up to date. Its list of pages grows or is replaced whole."""
        pages, known = self._uploaded[sequence.table]
        start = known if pages is sequence.pages else 0
        if start < len(sequence.pages):
            added = np.array(sequence.pages[start:], np.int32)
            # Attention reads the table early, but only after a copy or a graph's start, which wait for this.
            self._ops.write(added, self.page_table[sequence.table, start : len(sequence.pages)])
            self._uploaded[sequence.table] = (sequence.pages, len(sequence.pages))

    def _allocate(self, pages: int) -> torch.Tensor:
        return torch.empty(pages, *self._page_shape, dtype=self._ops.dtype, device=self._ops.device)

    def _resize(self, pages: int) -> None:
        for index in range(len(self.layers)):
            if len(self.layers[index]) != pages:
                moved = self._allocate(pages)
                moved[: self.pages] = self.layers[index][: self.pages]
                self.layers[index] = moved
                release_unused(self._ops.device)
