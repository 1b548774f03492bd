"""Owns the device: weights, caches and graphs. Runs one step at a time, and never waits for one."""

from bisect import bisect_left

import numpy as np
import torch
from torch import Tensor

from fastlook._models.decoder import Decoder, DeepFeatures
from fastlook._models.family import ImageEncoder, Vision
from fastlook._ops.capture import GraphPool
from fastlook._ops.types import PAGE_SIZE, Run
from fastlook._runtime import sampler, step_inputs
from fastlook._runtime.features import FeatureCache
from fastlook._runtime.job import Job
from fastlook._runtime.kv_cache import KVCache
from fastlook._runtime.memory import MemoryPlan, release_unused, reserve_working_memory
from fastlook._scheduling.scheduler import Chunk

GRAPH_ROWS = (1, 2, 4, 5, 8, 16, 24, 32, 40, 48, 64, 96, 128, 160, 192, 224, 256)
_MOST_ROWS_WITH_HEAD = 8  # a graph of so few rows ends in the logits of them all
_MAX_GRAPHS = 64


class Runner:
    def __init__(
        self, decoder: Decoder, vision: Vision | None, encoder: ImageEncoder | None, plan: MemoryPlan
    ) -> None:
        self.decoder = decoder
        self.plan = plan
        self.ops = ops = decoder.ops
        ops.graphs = None  # until the kernels are compiled
        self.cache = KVCache(decoder.config, plan, ops)
        self.features = None
        if vision and encoder:
            self.features = FeatureCache(
                encoder, ops, vision.depth, decoder.config.hidden_size, plan.feature_bytes
            )
        self.runs_ahead = ops.device.type == "cuda"  # whether launching a step returns before it has run
        self._graphs = GraphPool[Tensor](ops.device, _MAX_GRAPHS) if ops.device.type == "cuda" else None
        self._vision = vision
        self._sampled = torch.zeros(1, dtype=torch.int32, device=ops.device)

    def warm_up(self) -> None:
        """Compiles every kernel that any request can need."""
        self.ops.compile_kernels(self._rehearse)
        release_unused(self.ops.device)
        reserve_working_memory(self.ops.device, self.plan.working_bytes)
        if self.plan.graphs_tower:
            self.ops.graphs = self._graphs

    def grow_cache(self, wanted: int) -> int:
        if self.cache.can_grow:
            if self._graphs is not None:
                self._graphs.clear()
            release_unused(self.ops.device)
            self.cache.grow(wanted)
            reserve_working_memory(self.ops.device, self.plan.working_bytes)
        return self.cache.pages

    def forward(self, chunks: list[Chunk[Job]]) -> tuple[Tensor | None, list[Job]]:
        """Launches a step. Returns logits, and the job that each of their rows belongs to."""
        chunks = sorted(chunks, key=lambda chunk: chunk.rows > self.ops.short_run)
        runs, rows = [], 0
        for chunk in chunks:
            runs.append(Run(rows, chunk.rows, chunk.cached, chunk.sequence.table))
            rows += chunk.rows
        # First, so that the vision tower runs while the host prepares the rest.
        placed = self._image_features(chunks, runs)
        for chunk in chunks:
            self.cache.record_pages(chunk.sequence)

        jobs, last_rows = [], []
        for run, (job, _, _, samples, draft) in zip(runs, chunks, strict=True):
            for back in range(len(draft) + samples, 0, -1):
                jobs.append(job)
                last_rows.append(run.first_row + run.rows - back)

        is_short = runs[-1].rows <= self.ops.short_run and rows <= GRAPH_ROWS[-1]
        if self._graphs is not None and is_short and (placed is None or len(placed.features) == 1):
            result = self._graphed_step(self._graphs, chunks, runs, placed)
            result = result[:rows] if len(jobs) == rows else result[self._padded_indices(last_rows)]
            has_logits = rows <= _MOST_ROWS_WITH_HEAD
        else:
            wanted = None if len(jobs) == rows else self._padded_indices(last_rows)
            result, has_logits = self._direct_step(chunks, runs, placed, wanted), False
        if not jobs:
            return None, jobs
        return (result if has_logits else self.decoder.logits(result))[: len(jobs)], jobs

    def sample(self, logits: Tensor, jobs: list[Job]) -> sampler.Samples:
        samples = sampler.sample(logits, jobs, self.ops)
        self._sampled = samples.on_device
        return samples

    def _padded_indices(self, rows: list[int]) -> Tensor:
        """Each new count of rows may make cuBLAS load a kernel, which drains the GPU. So there are few."""
        if self.runs_ahead and len(rows) > _MOST_ROWS_WITH_HEAD:
            count = 32 if len(rows) <= 32 else -(-len(rows) // 64) * 64
            rows = rows + rows[-1:] * (min(count, self.plan.max_running) - len(rows))
        return self.ops.upload(np.array(rows, np.int64))

    def _direct_step(
        self, chunks: list[Chunk[Job]], runs: list[Run], placed: DeepFeatures | None, wanted: Tensor | None
    ) -> Tensor:
        packed = self.ops.upload(step_inputs.pack(chunks, sum(run.rows for run in runs)))
        long_runs = tuple(run for run in runs if run.rows > self.ops.short_run)
        table = self.cache.page_table[:, : self._table_width(runs, rounded=False)]
        step = step_inputs.unpack(packed, table, long_runs, one_run=len(runs) - len(long_runs) == 1)
        has_deep = placed is not None and len(placed.features) > 1
        deep = DeepFeatures(placed.rows, placed.features[1:]) if placed and has_deep else None
        return self.decoder.forward(
            self._embed(chunks, packed, placed), step, self.cache.layers, deep, wanted
        )

    def _graphed_step(
        self,
        graphs: GraphPool[Tensor],
        chunks: list[Chunk[Job]],
        runs: list[Run],
        placed: DeepFeatures | None,
    ) -> Tensor:
        rows = GRAPH_ROWS[bisect_left(GRAPH_ROWS, runs[-1].first_row + runs[-1].rows)]
        key = _, width, one_run = rows, self._table_width(runs, rounded=True), len(runs) == 1
        fields = step_inputs.pack(chunks, rows)
        if captured := graphs.find(key):
            hidden, packed = captured.inputs
            self._embed(chunks, self.ops.write(fields, packed), placed, hidden)
            return captured.replay(captured.inputs)

        def run(hidden: Tensor, packed: Tensor) -> Tensor:
            step = step_inputs.unpack(packed, self.cache.page_table[:, :width], one_run=one_run)
            hidden = self.decoder.forward(hidden, step, self.cache.layers)
            return self.decoder.logits(hidden) if rows <= _MOST_ROWS_WITH_HEAD else hidden

        packed = self.ops.upload(fields)
        return graphs.run_and_capture(key, run, (self._embed(chunks, packed, placed), packed))

    def _embed(
        self, chunks: list[Chunk[Job]], packed: Tensor, placed: DeepFeatures | None, out: Tensor | None = None
    ) -> Tensor:
        """Also settles what in `packed` depends on the step before."""
        if (assumed := step_inputs.assumptions(chunks)) is not None:
            step = step_inputs.unpack(packed, self.cache.page_table)
            self.ops.rebase(packed[step_inputs.TOKENS], step, self.ops.write(assumed), self._sampled)
        hidden = self.ops.embed(packed[step_inputs.TOKENS], self._sampled, self.decoder.embedding, out)
        if placed:
            self.ops.merge_features(hidden, placed.rows, placed.features[0])
        return hidden

    def _table_width(self, runs: list[Run], rounded: bool) -> int:
        whole = self.cache.page_table.shape[1]
        if not self.ops.reads_whole_page_table:
            return whole
        pages = -(-max(run.cached + run.rows for run in runs) // PAGE_SIZE)
        return min(whole, max(16, 1 << (pages - 1).bit_length())) if rounded else pages

    def _image_features(self, chunks: list[Chunk[Job]], runs: list[Run]) -> DeepFeatures | None:
        rows, features = [], []
        for (job, cached, count, *_), run in zip(chunks, runs, strict=True):
            for image in job.prompt.images if cached < job.prompt_length else ():
                first, end = image.rows_before(cached), image.rows_before(cached + count)
                if first == end:
                    continue
                assert self.features
                whole = job.features.pop(image.key, None)
                whole = self.features.get(image) if whole is None else whole
                if end < image.plan.tokens:
                    job.features[image.key] = whole
                rows.append(image.rows[first:end] + (run.first_row - cached))
                features.append(whole[:, first:end])
        if not rows:
            return None
        joined = features[0] if len(features) == 1 else torch.cat(features, dim=1)
        return DeepFeatures(self.ops.write(np.concatenate(rows).view(np.int32)).view(torch.int64), joined)

    def _rehearse(self, row_counts: tuple[int, ...]) -> None:
        """Runs a small image, and each distinct layer on padding rows."""
        if self.features and self._vision:
            for tokens in (1, 2):  # so few patches take the kernels for few rows
                plan = self._vision.plan(64 * tokens, 64, tokens, 1)
                self.features.encode(np.zeros((64, 64 * tokens, 3), np.uint8), plan)
        decoder = self.decoder.distinct_layers()
        for rows in row_counts:
            packed = self.ops.upload(step_inputs.pack((), rows))
            long_runs = (Run(0, rows, 0, 0),) if rows > self.ops.short_run else ()
            is_batch = rows == 4  # one will do; the other sizes of a lone run have kernels of their own
            step = step_inputs.unpack(packed, self.cache.page_table, long_runs, one_run=not is_batch)
            hidden = decoder.forward(self._embed([], packed, None), step, self.cache.layers)
            self.ops.sample(decoder.logits(hidden), packed)
