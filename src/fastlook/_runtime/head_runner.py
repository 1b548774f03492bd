"""Runs a draft head behind each step. Its drafts reach the next step on the device, ahead of the host."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastlook._models.decoder import Decoder, DeepFeatures
from fastlook._models.drafts.head import Cursor, DraftHead
from fastlook._models.family import plain_positions
from fastlook._ops.types import Batch
from fastlook._prompt.prompt import Prompt
from fastlook._runtime.batch import Shape
from fastlook._runtime.cache import Cache
from fastlook._runtime.sampler import draw_settings
from fastlook._runtime.sampling import Sampling
from fastlook._runtime.sequence import Sequence

MOST_ROWS = 32  # of a step with drafts; beyond this its cost grows with its rows
_MOST_BACKLOG = 8
Replay = Callable[[Hashable, Callable[..., Tensor], tuple[Tensor, ...]], Tensor]


class Tapped(NamedTuple):
    """What a step leaves for the head."""

    shape: Shape
    fields: Tensor
    states: Tensor  # of every row, or of those that drew a token if the head absorbs none
    drawing: list[int]  # the rows that drew a token
    following: np.ndarray  # each row's next token, as `Ops.embed` takes them
    features: DeepFeatures | None  # that stand for some of those


class HeadRunner:
    def __init__(self, head: DraftHead, model: Decoder, cache: Cache, replay: Replay) -> None:
        self.head, self._model, self._ops, self._cache, self._replay = head, model, model.ops, cache, replay
        # As `Ops.rebase` takes them: a negative count of rejected drafts moves a row on.
        rows = np.arange(MOST_ROWS // 2 * head.block_rows, dtype=np.int32)
        self._moves = {
            size: self._ops.upload(np.stack((rows, 0 * rows, -1 - rows % size), axis=1))
            for size in {1, head.block_rows}
        }
        self._none_accepted = self._ops.upload(rows[:1])
        self._backlog: list[tuple[Shape, Tensor, Tensor, Tensor]] = []  # lone rows that it has yet to see

    def follow(
        self, step: Tapped, drawn: list[Tensor], sequences: list[Sequence], count: int
    ) -> Tensor | None:
        """Shows the head a step, and drafts for `sequences`: [count, at least as many]."""
        state = step.states
        if self.head.absorbs:
            following = self._following(step, drawn[0])
            if step.shape.rows == 1 and not sequences:  # a paused head must cost a lone answer little
                self._backlog.append((step.shape, state.clone(), step.fields.clone(), following))
                self.catch_up(_MOST_BACKLOG)
                return None
            self.catch_up()
            state = self._absorb(step.shape, state, step.fields, following, step.drawing if sequences else [])
        with self._whole():
            return self._draft(step, state, drawn, sequences, count) if sequences else None

    def catch_up(self, least: int = 1) -> None:
        """Absorbs the backlog, as it must before any page is copied or given back."""
        if len(self._backlog) >= least:
            shapes, states, fields, following = zip(*self._backlog, strict=True)
            self._backlog, rows = [], len(shapes)
            width = max(shape.table_width for shape in shapes)
            shape = Shape(rows, width, graphed=shapes[-1].graphed and rows == _MOST_BACKLOG)
            self._absorb(shape, torch.cat(states), torch.cat(fields, dim=1), torch.cat(following), [])

    def warm_up(self, shape: Shape, fields: Tensor) -> None:
        """Runs all that may follow a step of padding. Only graphed shapes are captured."""
        ops, rows, model = self._ops, shape.rows, self._model.config
        states = torch.zeros(
            rows, len(self.head.taps) * model.hidden_size, dtype=ops.dtype, device=ops.device
        )
        step = Tapped(
            shape, fields, states, list(range(min(rows, MOST_ROWS))), np.zeros(rows, np.int32), None
        )
        blank = Sequence(Prompt([0], (), plain_positions(1)), Sampling(), 1)
        blank.in_flight.append([])
        drawn, replay = [fields[0]], self._replay
        if not shape.graphed:
            self._replay = lambda _, function, inputs: function(*inputs)
        try:
            self.follow(step, drawn, [], 0)
            self.follow(step, drawn, [blank], 1)
            if rows <= MOST_ROWS // 2 and not rows & (rows - 1):
                for count in range(1, min(self.head.draft_tokens, MOST_ROWS // rows - 1) + 1):
                    self.follow(step, drawn, [blank] * rows, count)
        finally:
            self._replay = replay

    @contextmanager
    def _whole(self) -> Iterator[None]:
        """The head is not sharded."""
        group, self._ops.group = self._ops.group, None
        try:
            yield
        finally:
            self._ops.group = group

    def _following(self, step: Tapped, sampled: Tensor) -> Tensor:
        if not self.head.reads_tokens:
            return step.states
        following = self._model.embed(self._ops.write(step.following), sampled)
        if step.features and self.head.reads_features:
            self._ops.merge_features(following, step.features.rows, step.features.features[0])
        return following

    def _absorb(
        self, shape: Shape, states: Tensor, fields: Tensor, following: Tensor, drawing: list[int]
    ) -> Tensor:
        """The head's state at each of the `drawing` rows."""
        head, drafts = self.head, bool(drawing)
        is_whole = drafts and shape.graphed and shape.rows <= MOST_ROWS
        in_place = is_whole and drawing[-1] == len(drawing) - 1
        wanted = self._ops.upload(np.array(drawing)) if drafts and not in_place else None

        def run(states: Tensor, fields: Tensor, following: Tensor) -> Tensor:
            kept = None if is_whole else wanted if drafts else fields.new_empty(0, dtype=torch.int64)
            batch = shape.batch(fields, self._cache.page_tables)
            with self._whole():
                return head.absorb(self._model, states, following, batch, self._cache.layers, kept)

        inputs = states, fields, following
        if not shape.graphed or (drafts and not is_whole):
            return run(*inputs)
        state = self._replay(("absorb", shape, drafts), run, inputs)
        return state if wanted is None else state[wanted]

    def _draft(
        self, step: Tapped, state: Tensor, drawn: list[Tensor], sequences: list[Sequence], count: int
    ) -> Tensor:
        ops, size = self._ops, 1 << (len(sequences) - 1).bit_length()
        sequences = sequences + sequences[-1:] * (size - len(sequences))
        # A draft is drawn with the noise of its place, which depends on how many of this step's are accepted.
        reach = count + max(len(each.in_flight[-1]) for each in sequences)
        settings = ops.write(draw_settings([(each, 1 + at) for each in sequences for at in range(reach)]))
        picks = [
            (each.sampled_row, step.drawing[each.sampled_row], *range(at * reach, at * reach + count))
            for at, each in enumerate(sequences)
        ]
        rows = ops.upload(np.array(picks, np.int32).T.copy())
        if len(drawn) > 1:
            rows = rows + drawn[1].index_select(0, rows[0])
        width = min(step.shape.table_width * 2 + 2, self._cache.page_tables.shape[2])

        def run(state: Tensor, fields: Tensor, tokens: Tensor, settings: Tensor) -> Tensor:
            batch = Batch(fields, self._cache.page_tables[..., :width]).as_lone_rows()
            each = iter(settings.split(size))
            cursor, layers = Cursor(batch, tokens, self._advance), self._cache.layers
            return torch.stack(
                self.head.draft(
                    self._model, state, cursor, layers, lambda x: ops.sample(x, next(each)), count
                )
            )

        inputs = (
            state.index_select(0, rows[0]),
            step.fields.index_select(1, rows[1]),
            drawn[0].index_select(0, rows[0]),
            settings.index_select(0, rows[2:].flatten()),
        )
        return self._replay(("draft", size, count, width), run, inputs)

    def _advance(self, batch: Batch, run_rows: int) -> None:
        self._ops.rebase(batch, self._moves[run_rows][: batch.short_rows], self._none_accepted)
