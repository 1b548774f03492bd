"""From logits to the next frame, on the device alone: drawing, repetition and the delay pattern."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastlook._models.decoder import Decoder
from fastlook._ops.reference import Ops
from fastlook._ops.reference_sampling import SETTINGS
from fastlook._runtime.sampler import Sampler, StepOutput
from fastlook._speech.codebooks import Codebooks
from fastlook._speech.family import FrameEncoder

_NEVER = 2**30


class Repeats(NamedTuple):
    """A code that its codebook's last `window` frames hold `limit` times is drawn again, unfiltered."""

    window: int = 7
    limit: int = 2


class Draws(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    redraw_repeats: bool = True


class FrameChooser:
    """Its tensors never move, so that a graph can hold them. `frame` is the latest frame."""

    def __init__(self, books: Codebooks, repeats: Repeats, ops: Ops) -> None:
        self._books, self._repeats, self._ops = books, repeats, ops

        def state(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=ops.device)

        self._recent = state(max(repeats.window, 1), books.count)
        self.frame = self._recent[-1]
        self._limits = state(books.size)  # by code
        # Each codebook's draw, and then its draw in case that one is a repeat.
        self._settings = state(2 * books.count, SETTINGS.itemsize // 4)
        self._until_sound = state(books.count)  # frames for which a codebook must still give the begin code
        self._until_end = state(books.count)  # counts down once any codebook has ended

    def reset(self, draws: Draws, earlier: np.ndarray) -> None:
        """Starts a stream, whose first frame is all begin codes. `earlier` are the prompt's frames."""
        books, window = self._books, len(self._recent)
        begin = np.full((window, books.count), books.begin)
        limits = np.full(books.size, self._repeats.limit if draws.redraw_repeats else _NEVER)
        limits[[books.begin, books.end]] = _NEVER
        for state, values in (
            (self._recent, np.concatenate((begin, earlier, begin[:1]))[-window:]),
            (self._limits, limits if self._repeats.window else np.full_like(limits, _NEVER)),
            (self._settings, _settings(draws, books.count)),
            (self._until_sound, np.arange(books.count)),
            (self._until_end, np.arange(books.count) + 1),
        ):
            state.copy_(self._ops.upload(values.astype(np.int32)))

    def draw(self, logits: Tensor) -> Tensor:
        return self._ops.sample(logits.repeat(2, 1), self._settings).view(2, -1)

    def choose(self, logits: Tensor) -> None:
        """Takes [codebooks, size]. A code of -1 marks logits that are not finite."""
        first, second = self.draw(logits)
        is_repeat = (self._recent == first).sum(0, dtype=torch.int32) >= self._limits[first]
        frame = torch.where(is_repeat, second, first)
        frame.masked_fill_(self._until_sound > 0, self._books.begin)
        frame.masked_fill_(self._until_end <= 0, self._books.end)

        self._recent.copy_(torch.cat((self._recent[1:], frame[None])))
        self._until_sound.sub_(1)
        self._until_end.sub_((frame == self._books.end).any().int())
        self._settings[:, -1].add_(1)  # a new key for the noise


class FrameSampler(Sampler):
    """For one sequence at a time. Its token is always 0, and the frame goes to the host as a detail."""

    def __init__(
        self, books: Codebooks, repeats: Repeats, ops: Ops, decoder: Decoder, encoder: FrameEncoder
    ) -> None:
        super().__init__(ops)
        self.chooser = FrameChooser(books, repeats, ops)
        self._embedding, self._encoder = decoder.embedding, encoder
        self._token = torch.zeros(1, dtype=torch.int32)
        self._on_device = self._token.to(ops.device)

    def warm_up(self, logits: Tensor) -> None:
        if self.ops.graphs is None:  # its kernels may not run yet, so nothing may index by a result
            self.chooser.draw(logits.view(len(self.chooser.frame), -1))
        else:
            self.ops.replay(id(self), self._next_frame, logits)

    def __call__(self, logits: Tensor, sequences: list[Any]) -> StepOutput:
        if not sequences[0].generated:
            self.chooser.reset(sequences[0].draws, sequences[0].earlier)
        frame = self.ops.download(self.ops.replay(id(self), self._next_frame, logits))
        return StepOutput(sequences, [self._on_device], [self._token], lambda _: frame.numpy().copy())

    def _next_frame(self, logits: Tensor) -> Tensor:
        self.chooser.choose(logits.view(len(self.chooser.frame), -1))
        torch.sum(self._encoder.codes(self.chooser.frame[None]), 1, out=self._embedding)
        return self.chooser.frame


def _settings(draws: Draws, count: int) -> np.ndarray:
    keys = np.random.default_rng(draws.seed % 2**64).integers(_NEVER, size=(2 * count, 2)).tolist()
    filters = [(draws.temperature, draws.top_p, 0, draws.top_k)] * count + [(1, 1, 0, 0)] * count
    rows = [(*row, *key) for row, key in zip(filters, keys, strict=True)]
    return np.array(rows, SETTINGS).view(np.int32).reshape(2 * count, -1)
