"""Owns the device: weights, caches and graphs. Launches one step at a time, and never waits for one."""

import time
from bisect import bisect_left
from collections.abc import Callable, Hashable
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastlook import _process
from fastlook._models.decoder import Decoder, DeepFeatures
from fastlook._models.drafts.head import DraftHead
from fastlook._models.family import Encoder, Family, finish
from fastlook._ops.graphs import GRAPH_ROWS, GraphPool
from fastlook._ops.types import PAGE_SIZE, TOKENS, Run
from fastlook._parallel.group import Group
from fastlook._runtime import batch, memory, readings
from fastlook._runtime.batch import Shape
from fastlook._runtime.cache import Cache
from fastlook._runtime.head_runner import HeadRunner, Tapped
from fastlook._runtime.media_encoder import MediaEncoder
from fastlook._runtime.sampler import Sampler, StepOutput
from fastlook._runtime.sequence import Sequence
from fastlook._runtime.unpacked import UnpackedWeights
from fastlook._scheduling.scheduler import Chunk, PageCopy

_MOST_ROWS_WITH_HEAD = 8  # a graph of so few rows ends in the logits of them all
_MAX_GRAPHS = 192
_RETRY_S = 5  # after the cache could not grow


class Runner:
    """Under tensor parallelism each rank has one, and rank 0's tells the others what to do."""

    def __init__(
        self,
        family: Family,
        decoders: list[Decoder],
        encoder: Encoder | None,
        sampler: Sampler,
        plan: memory.MemoryPlan,
        group: Group | None,
        head: DraftHead | None = None,
        has_adapters: bool = False,
    ) -> None:
        self.family, self.decoders, self.sampler, self.plan, self.group = (
            family,
            decoders,
            sampler,
            plan,
            group,
        )
        self.decoder = decoders[-1]  # the one that writes
        self._adapted = (False, True)[: 1 + has_adapters]  # the values that `Shape.adapted` takes
        self.ops = ops = self.decoder.ops
        ops.graphs = ops.group = None  # until the kernels are compiled
        config, depth = self.decoder.config, family.vision.depth if family.vision else 1
        self.cache = Cache(config, plan, ops)
        self.media = MediaEncoder(encoder, ops, depth, config.hidden_size, plan) if encoder else None
        # Whether launching a step returns before it has run.
        self.runs_ahead = ops.device.type == "cuda" and (group is None or group.is_on_device)
        self.keeps_prefixes = True  # whether the cache grows for idle ones
        # The reference operations route experts, and walk recurrent layers' pages, on the host.
        is_static = ops.replays or not (config.is_recurrent or config.experts)
        self._graphs = GraphPool[Any](ops.device, _MAX_GRAPHS) if self.runs_ahead and is_static else None
        self.head = HeadRunner(head, self.decoder, self.cache, self._replay) if head else None
        self._tapped: Tapped | None = None
        self._sampled = [torch.zeros(1, dtype=torch.int32, device=ops.device)]  # `StepOutput.on_device`
        self.unpacked = UnpackedWeights(self.decoder, plan)
        self._retry_at = {False: 0.0, True: 0.0}  # by whether the growth is needed

    def warm_up(self) -> None:
        """Compiles every kernel that any request can need."""
        self.ops.compile_kernels(self._meet_kernels)
        memory.release_unused(self.ops.device)
        memory.reserve_working_memory(self.ops.device, self.plan.working_bytes)
        self.ops.group = self.group
        if self.plan.graphs_tower or not self.family.vision:
            self.ops.graphs = self._graphs
        # While a graph is captured, some CUDA calls fail on every other thread. So a guest does it now.
        if self._graphs is not None and not _process.is_ours and not (self.group and self.group.rank):
            self._graphs.capture_ahead(self._meet_graphs)

    def forward(self, chunks: list[Chunk[Sequence]]) -> tuple[Tensor | None, list[Sequence]]:
        """Launches a step. Returns logits, and the sequence that each of their rows belongs to."""
        ops = self.ops
        chunks, runs = batch.lay_out(chunks, ops.short_run)
        head = self.head.head if self.head else None
        shifted = batch.take_features(chunks, runs, ops, 1) if head and head.reads_tokens else None
        placed = batch.take_features(chunks, runs, ops)
        if updates := [update for chunk in chunks for update in self.cache.new_pages(chunk.sequence)]:
            self._on_every_rank("_record_pages", updates)
        sequences, last_rows = [], []
        for run, (sequence, _, _, samples, draft) in zip(runs, chunks, strict=True):
            for back in range(len(draft) + samples, 0, -1):
                sequences.append(sequence)
                last_rows.append(run.first_row + run.rows - back)

        if runs[-1].rows > GRAPH_ROWS[-1] and not self.group:
            self.unpacked.before_prompt(len(chunks))
        deep = (placed.rows, placed.features[1:]) if placed and len(placed.features) > 1 else ()
        read, adapted = readings.due(chunks, runs), any(chunk.sequence.adapter for chunk in chunks)
        shape = self._shape(
            runs, chunks[0].sequence.decoder_at(chunks[0].cached), not deep, adapted, bool(read)
        )
        decoder, rows = self.decoders[shape.decoder], runs[-1].first_row + runs[-1].rows
        packed = batch.pack(chunks, shape.rows, len(self.cache.pages), adapted)
        captured = self._graphs.find(shape) if self._graphs is not None else None
        fields = ops.write(packed, captured.inputs[1]) if captured else ops.upload(packed)
        if moves := batch.moves(chunks, runs):
            moved = shape.batch(fields, self.cache.page_tables)
            ops.rebase(moved, ops.write(np.array(moves, np.int32)), self._sampled[1])
        hidden = decoder.embed(fields[TOKENS], self._sampled[0], captured and captured.inputs[0])
        if placed:
            ops.merge_features(hidden, placed.rows, placed.features[0])
        del placed

        wanted = None if len(sequences) == rows else self._padded_indices(last_rows)
        runs_whole = shape.graphed or bool(read or (head and head.absorbs))
        result, states = self._on_every_rank(
            "_step", shape, hidden, fields, None if runs_whole else wanted, *deep
        )
        if runs_whole:
            readings.take(read, result, decoder, self.plan.max_running)
            result = result[:rows] if wanted is None else result[wanted]
        if head:
            states = states[wanted] if runs_whole and wanted is not None and not head.absorbs else states
            plain = shape._replace(adapted=False), fields[: len(fields) - adapted]  # a head has no adapters
            self._tapped = Tapped(
                *plain, states, last_rows, batch.following_tokens(chunks, shape.rows), shifted
            )
        if not sequences:
            return None, sequences
        if read and not any(each.writes for each in sequences):  # their tokens only show if states are finite
            return result[: len(sequences), :16].float().contiguous(), sequences
        return (result if _ends_in_logits(shape) else decoder.logits(result))[: len(sequences)], sequences

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> StepOutput:
        output = self.sampler(logits, sequences)
        self._sampled = output.on_device
        for row in reversed(range(len(sequences))):
            sequences[row].sampled_row = row
        return output

    def draft(self, sequences: list[Sequence], count: int) -> tuple[Tensor, int] | None:
        """Runs the head behind the step. Returns [count, sequences], and their place in `_sampled`."""
        step, self._tapped = self._tapped, None
        drafts = self.head.follow(step, self._sampled, sequences, count) if self.head and step else None
        if drafts is None:
            return None
        drawn = self._sampled[0]
        self._sampled = [torch.cat((drawn, drafts.flatten())), *self._sampled[1:]]
        return self._sampled[0][len(drawn) :].view(drafts.shape), len(drawn)

    def copy_pages(self, copies: list[PageCopy]) -> None:
        if self.head:
            self.head.catch_up()
        self._on_every_rank("_copy_pages", copies)

    def grow_cache(self, group: int, wanted: int, needed: bool) -> int:
        """Doubles within its share, and then borrows what other groups have not taken of theirs.

        For idle prefixes it borrows nothing, and takes only memory that is to spare.
        """
        size, share = self.cache.pages[group], self.plan.max_pages[group]
        most = self.cache.most_pages(group) if needed else min(self.cache.most_pages(group), share)
        if needed and most < min(wanted, share):
            self.cache.claimed[group] = min(max(wanted, 2 * size, self.cache.claimed[group]), share)
        if size < most and time.monotonic() >= self._retry_at[needed] and (needed or self.keeps_prefixes):
            if not needed:
                most = min(most, size + memory.spare_bytes(self.ops.device) // self.cache.page_bytes[group])
            try:
                if most > size:
                    usual = min(2 * size, share) if wanted <= share else size + size // 8
                    pages = min(max(wanted, usual), most)
                    if needed:
                        self.unpacked.make_room((pages - size) * self.cache.page_bytes[group])
                    self.resize_cache(group, pages)
            except Exception as error:  # another program has taken what the plan counted on
                if not memory.is_out_of_memory(error):
                    raise
            if self.cache.pages[group] == size:
                self._retry_at[needed] = time.monotonic() + _RETRY_S
        return self.cache.pages[group]

    def resize_cache(self, group: int, pages: int) -> None:
        if pages == self.cache.pages[group]:
            return
        if self.head:
            self.head.catch_up()
        if self.cache.moves and self._graphs is not None:
            self._graphs.clear()
            memory.release_unused(self.ops.device)
        self.cache.resize(group, pages)
        if self.group and not self.group.rank:  # only now, since rank 0 may fail and go on
            with self.group.in_step():
                self.group.send("resize_cache", group, pages)
        if self.cache.moves:
            memory.reserve_working_memory(self.ops.device, self.plan.working_bytes)

    def capture_graphs(self) -> None:
        """Those that would be captured on first use, when each stalls every stream."""
        if self._graphs is not None and not self._graphs.frozen:
            self._meet_graphs()

    def follow(self) -> None:
        """Does what rank 0 asks, until it is closed."""
        assert self.group
        methods: dict[str, Any] = {
            each.__name__: each
            for each in (self._step, self._record_pages, self._copy_pages, self.resize_cache)
        }
        while call := self.group.receive():
            methods[call[0]](*call[1:])

    def _on_every_rank(self, method: str, *arguments: Any) -> Any:
        if self.group is None:
            return getattr(self, method)(*arguments)
        with self.group.in_step():
            self.group.send(method, *arguments)
            return getattr(self, method)(*arguments)

    def _record_pages(self, updates: list[Any]) -> None:
        self.cache.record_pages(updates)

    def _copy_pages(self, copies: list[PageCopy]) -> None:
        self.cache.copy_pages(copies)

    def _step(
        self, values: Any, hidden: Tensor, fields: Tensor, wanted: Tensor | None = None, *deep: Tensor
    ) -> tuple[Tensor, Any]:
        """Hidden states or logits, and the states that a draft head reads."""
        long_runs = tuple(Run(*run) for run in values[-1])  # other ranks get lists
        shape = Shape(*values)._replace(long_runs=long_runs)
        decoder, added = self.decoders[shape.decoder], DeepFeatures(*deep) if deep else None

        def run(hidden: Tensor, fields: Tensor) -> tuple[Tensor, Any]:
            described, tapped = (
                shape.batch(fields, self.cache.page_tables),
                self.head.head.taps if self.head else (),
            )
            taps, states = dict.fromkeys(tapped, hidden), None
            hidden = decoder.forward(hidden, described, self.cache.layers, added, wanted, taps=taps)
            if tapped:
                parts = [taps[index] if index < len(decoder.blocks) else hidden for index in tapped]
                states = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            return decoder.logits(hidden) if decoder.head and _ends_in_logits(shape) else hidden, states

        return self._replay(shape, run, (hidden, fields)) if shape.graphed else run(hidden, fields)

    def _replay(self, key: Hashable, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Any:
        return function(*inputs) if self._graphs is None else self._graphs.run(key, function, inputs)

    def _shape(self, runs: list[Run], decoder: int, may_graph: bool, adapted: bool, reads: bool) -> Shape:
        rows, whole = runs[-1].first_row + runs[-1].rows, self.cache.page_tables.shape[2]
        long_runs = tuple(run for run in runs if run.is_long(self.ops.short_run))
        pages = whole
        if self.ops.reads_whole_page_table:
            pages = -(-max(run.cached + run.rows for run in runs) // PAGE_SIZE)
        if self._graphs is not None and may_graph and not long_runs and rows <= GRAPH_ROWS[-1]:
            width = min(whole, max(16, 1 << (pages - 1).bit_length()))
            least = max(rows, reads * (_MOST_ROWS_WITH_HEAD + 1))  # readings need the states, not logits
            shape = Shape(
                GRAPH_ROWS[bisect_left(GRAPH_ROWS, least)], width, len(runs) == 1, decoder, True, adapted
            )
            if not self._graphs.frozen or self._graphs.find(shape):
                return shape
        return Shape(rows, pages, len(runs) - len(long_runs) == 1, decoder, False, adapted, long_runs)

    def _padded_indices(self, rows: list[int]) -> Tensor:
        """Each new count of rows may make cuBLAS load a kernel, which drains the GPU. So there are few."""
        if self.runs_ahead and len(rows) > _MOST_ROWS_WITH_HEAD:
            count = 32 if len(rows) <= 32 else -(-len(rows) // 64) * 64
            rows = rows + rows[-1:] * (min(count, self.plan.max_running) - len(rows))
        return self.ops.upload(np.array(rows, np.int64))

    def _padding(self, rows: int, adapted: bool = False) -> tuple[Tensor, Tensor]:
        """A step's hidden states and fields."""
        hidden = torch.zeros(
            rows, self.decoder.config.hidden_size, dtype=self.ops.dtype, device=self.ops.device
        )
        return hidden, self.ops.upload(batch.pack((), rows, len(self.cache.pages), adapted))

    def _encode_blanks(self, width: int, height: int, tokens: int | None, count: int = 1) -> None:
        if self.media and self.family.vision:
            blank = np.zeros((height, width, 3), np.uint8), self.family.vision.plan(width, height, tokens, 1)
            finish(self.media.encode([blank] * count))

    def _meet_kernels(
        self, row_counts: tuple[int, ...], pictures: tuple[tuple[int, int, int | None], ...]
    ) -> None:
        """Runs pictures of these widths, heights and tokens, and each distinct block on padding rows."""
        for picture in pictures:
            self._encode_blanks(*picture)
        two_way = bool(self.family.vision and self.family.vision.two_way_rows)
        cases = [(rows, False) for rows in row_counts] + [(max(row_counts), True)] * two_way
        for decoder, (rows, two_way), adapted in product(self.decoders, cases, self._adapted):
            is_batch = rows == 4  # one will do; the other sizes of a lone run have kernels of their own
            long_runs = (Run(0, rows, 0, 0, two_way),) if rows > self.ops.short_run and not is_batch else ()
            hidden, fields = self._padding(rows, adapted)
            if self.media and long_runs:
                self.ops.merge_features(
                    hidden, torch.arange(rows - 1, device=hidden.device), hidden[1:].clone()
                )
            described = Shape(rows, 24, not is_batch, long_runs=long_runs).batch(
                fields, self.cache.page_tables
            )
            hidden = decoder.forward(hidden, described, self.cache.layers, only=decoder.distinct_blocks())
            if decoder.head:
                self.sampler.warm_up(decoder.logits(hidden)[:1])
            if self.head and not (two_way or adapted):
                self.head.warm_up(Shape(rows, 24, not is_batch, long_runs=long_runs), fields)

    def _meet_graphs(self) -> None:
        whole = self.cache.page_tables.shape[2]
        widths = (
            {min(whole, 16 << power) for power in range(20)} if self.ops.reads_whole_page_table else {whole}
        )
        for decoder, rows, one_run, width, adapted in product(
            range(len(self.decoders)), GRAPH_ROWS[::-1], (False, True), widths, self._adapted
        ):
            occurs = rows <= self.ops.short_run if one_run else min(rows, self.plan.max_running) > 1
            # The reference operations gather each row's whole table, so their largest batches go without.
            if occurs and (rows * width <= 8 * whole or not self.ops.reads_whole_page_table):
                result, _ = self._on_every_rank(
                    "_step",
                    Shape(rows, width, one_run, decoder, True, adapted),
                    *self._padding(rows, adapted),
                )
                if self.head and not adapted:
                    self.head.warm_up(Shape(rows, width, one_run, decoder, True), self._padding(rows)[1])
        self.sampler.warm_up(result)
        for tiles in range(
            self.family.vision.graph_tiles if self.family.vision and self.plan.graphs_tower else 0
        ):
            self._encode_blanks(64, 64, 1, tiles + 1)


def _ends_in_logits(shape: Shape) -> bool:
    return shape.graphed and shape.rows <= _MOST_ROWS_WITH_HEAD
