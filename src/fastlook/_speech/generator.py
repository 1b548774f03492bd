"""Writes frames for one prompt at a time. A frame is one graph, and the host follows a frame behind."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from fastlook._errors import GenerationError
from fastlook._models.decoder import Decoder
from fastlook._ops.types import PAGE_SIZE, Run, Step
from fastlook._runtime.graphs import GraphRunner
from fastlook._speech.chooser import Draws, FrameChooser, Repeats
from fastlook._speech.network import Network
from fastlook._speech.prompt import Parts


class FrameGenerator:
    """For one thread at a time."""

    def __init__(self, network: Network, repeats: Repeats, context: int, chunk_rows: int) -> None:
        self.network, self.context, self._chunk_rows = network, context, chunk_rows
        self.ops = ops = network.audio.ops
        self.chooser = FrameChooser(network.books, repeats, ops)
        config, pages = network.audio.config, -(-context // PAGE_SIZE)
        shape = (pages + 1, 2, config.kv_heads, PAGE_SIZE, config.head_dim)  # page 0 is for padding
        self._cache = [torch.empty(shape, dtype=ops.dtype, device=ops.device) for _ in range(config.layers)]
        self._page_table = ops.upload(np.arange(1, pages + 1, dtype=np.int32)[None])
        self._offsets = ops.upload(network.books.offsets)
        self._zero = ops.upload(np.zeros(1, np.int32))
        self._place = ops.upload(_places(0, 1))  # of the next frame's step
        self._length = 0
        self._on_cuda = ops.device.type == "cuda"
        self._step = GraphRunner(self._audio_step, copy_outputs=False) if self._on_cuda else self._audio_step

    @contextmanager
    def running(self) -> Iterator[None]:
        """What `begin` and `advance` must be called within."""
        with torch.inference_mode(), torch.cuda.device(self.ops.device) if self._on_cuda else nullcontext():
            yield

    def warm_up(self) -> None:
        """Compiles every kernel that a request can need, and captures the step."""
        with self.running():
            self.ops.compile_kernels(self._rehearse)
        if self._on_cuda:
            self.generate([np.zeros(1, np.int32)], Draws(), 3)

    def room_after(self, prompt: Parts) -> int:
        """The most frames that can follow. The last needs no place in the cache."""
        return self.context + 1 - sum(map(len, prompt))

    def generate(
        self,
        prompt: Parts,
        draws: Draws,
        most: int,
        on_frame: Callable[[], object] = lambda: None,
        ignore_end: bool = False,
    ) -> np.ndarray:
        """Up to `most` frames in the delay pattern. `on_frame` follows each step, and may raise to stop."""
        books = self.network.books
        frames = [np.full(books.count, books.begin, np.int32)]
        with self.running():
            self.begin(prompt, draws)
            for frame in self._frames(min(most, self.room_after(prompt)) - 1):
                if frame.min() < 0:
                    raise GenerationError(
                        f"The model's logits are not finite in {self.ops.dtype}. "
                        'Check its weights, or try dtype="bfloat16" or "float32".'
                    )
                frames.append(frame)
                on_frame()
                if books.is_last(frame) and not ignore_end:
                    break
        return np.stack(frames)

    def begin(self, prompt: Parts, draws: Draws) -> None:
        """Reads the prompt. Attention is causal, so each run of text or audio can take its own decoder."""
        self._length = 0
        for part in prompt:
            decoder = self.network.text if part.ndim == 1 else self.network.audio
            for start in range(0, len(part), self._chunk_rows):
                self._prefill(decoder, part[start : start + self._chunk_rows])
        no_frames = np.empty((0, self.network.books.count), np.int32)
        self.chooser.reset(draws, np.concatenate([no_frames, *(part for part in prompt if part.ndim == 2)]))
        self._place.copy_(self.ops.upload(_places(self._length, 1)))

    def advance(self) -> Tensor:
        """Launches the step from `chooser.frame` to the next. Its logits last until the next call."""
        self._length += 1
        return self._step(width=self._table_width())

    def _frames(self, count: int) -> Iterator[np.ndarray]:
        in_flight: deque[tuple[Tensor, torch.Event | None]] = deque()
        for launched in range(1, count + 1):
            self.advance()
            on_host = self.chooser.frame.to("cpu", non_blocking=self._on_cuda, copy=True)
            in_flight.append((on_host, torch.cuda.current_stream().record_event() if self._on_cuda else None))
            # One step stays queued while the host waits for the one before it.
            while len(in_flight) > (self._on_cuda and launched < count):
                on_host, arrived = in_flight.popleft()
                if arrived:
                    arrived.synchronize()
                yield on_host.numpy().copy()  # lets the pinned block be used again

    def _audio_step(self, width: int) -> Tensor:
        audio = self.network.audio
        hidden = self._embed(audio, self.chooser.frame[None])
        step = self._describe(self._place, self._zero, width)
        logits = audio.logits(audio.forward(hidden, step, self._cache)).view(self.network.books.count, -1)
        self.chooser.choose(logits)
        # Last, and by PyTorch: attention reads these before it waits for the kernel ahead of it.
        self._place.add_(1)
        return logits

    def _prefill(self, decoder: Decoder, ids: np.ndarray) -> None:
        rows, cached = len(ids), self._length
        self._length += rows
        places, tables = self.ops.upload(_places(cached, rows)), self._zero.new_zeros(rows)
        step = self._describe(places, tables, self._table_width(), cached)
        # The first frame is fixed, so no row's result is wanted.
        decoder.forward(self._embed(decoder, self.ops.upload(ids)), step, self._cache, wanted=tables[:0])

    def _embed(self, decoder: Decoder, ids: Tensor) -> Tensor:
        """A frame's embedding is the sum of its codes'."""
        if ids.dim() == 1:
            return self.ops.embed(ids, self._zero, decoder.embedding)
        codes = self.ops.embed((ids + self._offsets).flatten(), self._zero, decoder.embedding)
        return codes.unflatten(0, ids.shape).sum(1)

    def _describe(self, places: Tensor, tables: Tensor, width: int, before: int = 0) -> Step:
        slots, lengths, cached = places[3:]
        runs = (Run(0, len(slots), before, 0),) if len(slots) > self.ops.short_run else ()
        return Step(places[:3], slots, lengths, cached, tables, self._page_table[:, :width], runs)

    def _table_width(self) -> int:
        """In powers of two where it matters, since each width is a graph."""
        whole = self._page_table.shape[1]
        if not self.ops.reads_whole_page_table:
            return whole
        return min(whole, max(16, 1 << ((self._length - 1) // PAGE_SIZE).bit_length()))

    def _rehearse(self, row_counts: tuple[int, ...]) -> None:
        """No kernel runs here, so nothing may index by a result."""
        for decoder in (self.network.text.distinct_layers(), self.network.audio.distinct_layers()):
            for rows in row_counts:
                padding = self._zero.new_zeros(len(self._place), rows)
                step = self._describe(padding, padding[0], 1)
                hidden = decoder.forward(self._embed(decoder, padding[0]), step, self._cache)
        self.chooser.draw(self.network.audio.logits(hidden[:1]).view(self.network.books.count, -1))


def _places(cached: int, rows: int) -> np.ndarray:
    """A Step's three positions, slots, lengths and cached lengths. For one row, all grow by 1 a step."""
    at = np.arange(cached, cached + rows, dtype=np.int32)
    return np.stack((at, at, at, at + PAGE_SIZE, at + 1, np.full_like(at, cached)))
