"""Cuts each step into pieces whose shapes a few graphs cover, and compiles them all while loading."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastlook._models.decoder import Decoder, DeepFeatures
from fastlook._models.family import ImageEncoder, Vision
from fastlook._ops.types import PAGE_SIZE, Run, Step
from fastlook._runtime import step_inputs
from fastlook._runtime.memory import MemoryPlan
from fastlook._runtime.runner import Runner

_ONE_LONG_RUN = (Run(0, 0, 0, 0),)  # its sizes are in the tensors: as Python numbers they would recompile
# The compiler tunes its loops for the first sizes that it sees, so these are typical ones.
_PROMPT_ROWS, _BATCH_ROWS, _TABLE_WIDTH, _IMAGE_SIDE = 200, 5, 24, 1000


def _step(fields: Tensor, pages: Tensor, long_runs: tuple[Run, ...]) -> Step:
    by_field = fields.T
    return Step(by_field[:3], by_field[3], by_field[4], by_field[5], by_field[6], pages.T, long_runs)


def _decode(layer: Decoder, hidden: Tensor, fields: Tensor, pages: Tensor, cache: Tensor) -> Tensor:
    return layer.forward(hidden.clone(), _step(fields, pages, ()), [cache])


def _prefill(layer: Decoder, hidden: Tensor, fields: Tensor, pages: Tensor, cache: Tensor) -> Tensor:
    return layer.forward(hidden.clone(), _step(fields, pages, _ONE_LONG_RUN), [cache])


def _pieces(step: Step) -> Iterator[tuple[bool, slice, Tensor]]:
    """Whether each is a long run, its rows, and its page table with the width first."""

    def by_width(table: Tensor) -> Tensor:  # a width of 1 would need a graph of its own
        return F.pad(table, (0, max(2 - table.shape[1], 0))).T.contiguous()

    if step.short_rows:
        yield False, slice(step.short_rows), by_width(step.page_table)
    for run in step.long_runs:
        table = step.page_table[run.table, None, : -(-(run.cached + run.rows) // PAGE_SIZE)]
        yield True, slice(run.first_row, run.first_row + run.rows), by_width(table)


@dataclass(frozen=True, eq=False)
class _CompiledDecoder(Decoder):
    """Weights are inputs of a graph, so all layers of a kind share one."""

    plain: Decoder

    @cached_property
    def _single_layers(self) -> list[Decoder]:
        return [replace(self.plain, layers=[layer]) for layer in self.layers]

    def forward(
        self,
        hidden: Tensor,
        step: Step,
        cache: Sequence[Tensor],
        deep: DeepFeatures | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        fields = torch.vstack(
            (step.positions, step.slots, step.lengths, step.cached, step.tables)
        ).T.contiguous()
        pieces = list(_pieces(step))
        for index, layer in enumerate(self._single_layers):
            if deep is not None and 0 < index <= len(deep.features):
                hidden.index_add_(0, deep.rows, deep.features[index - 1])
            parts = [
                self.ops.run(
                    _prefill if is_long else _decode, layer, hidden[rows], fields[rows], pages, cache[index]
                )
                for is_long, rows, pages in pieces
            ]
            hidden = parts[0] if len(parts) == 1 else torch.cat(parts)
        return hidden if wanted is None else hidden[wanted]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.run(self.plain.logits, hidden)


class CompiledRunner(Runner):
    def __init__(
        self, decoder: Decoder, vision: Vision | None, encoder: ImageEncoder | None, plan: MemoryPlan
    ) -> None:
        super().__init__(_CompiledDecoder(**vars(decoder), plain=decoder), vision, encoder, plan)

    def warm_up(self) -> None:
        if self.features and self._vision:
            pixels = np.zeros((_IMAGE_SIDE, _IMAGE_SIDE, 3), np.uint8)
            smallest, *larger = (self._vision.plan(*pixels.shape[:2], cap, 1) for cap in (1, 256, 512, None))
            several_tiles = next((plan for plan in larger if plan.tokens > 2 * smallest.tokens), larger[-1])
            for plan in dict.fromkeys((several_tiles, smallest)):
                self.features.encode(pixels, plan)
            rows = torch.arange(_PROMPT_ROWS - 1, device=self.ops.device)
            self.ops.merge_features(self._blank(_PROMPT_ROWS), rows, self._blank(len(rows)))
        self._step_on_padding(_PROMPT_ROWS, (Run(0, _PROMPT_ROWS, 0, 0),))
        for count in (_BATCH_ROWS, 1):
            self.decoder.logits(self._step_on_padding(count, ()))
        super().warm_up()

    def _blank(self, rows: int) -> Tensor:
        return self.decoder.norm.weight.new_zeros(rows, self.decoder.config.hidden_size)

    def _step_on_padding(self, rows: int, long_runs: tuple[Run, ...]) -> Tensor:
        packed = self.ops.upload(step_inputs.pack((), rows))
        step = step_inputs.unpack(packed, self.cache.page_table[:, :_TABLE_WIDTH], long_runs)
        return self.decoder.forward(self._blank(rows), step, self.cache.layers)
