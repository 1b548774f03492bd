"""Frames of sound from the engine, with no codec. A frame counts as a token."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.files import Files
from fastlook._engine.config import EngineConfig
from fastlook._engine.failures import not_finite
from fastlook._engine.model import BaseModel
from fastlook._engine.settings import whole_number
from fastlook._errors import InputError, LoadError
from fastlook._limits import Limits
from fastlook._media.picture import ImagePlan
from fastlook._models.family import plain_positions
from fastlook._prompt.prompt import MediaItem, Prompt
from fastlook._runtime.sampling import Sampling
from fastlook._runtime.sequence import Sequence
from fastlook._speech.family import speech_family
from fastlook._speech.prompt import Parts
from fastlook._speech.sampler import Draws, FrameSampler, Repeats

_DEFAULT_CONTEXT = 8192  # five minutes of sound


class FrameModel(BaseModel):
    """Any number of threads may use it. Their requests run one at a time, in order of arrival."""

    def __init__(self, config: EngineConfig, limits: Limits) -> None:
        asked = {
            "draft": config.draft,
            "tensor_parallel": config.tensor_parallel > 1,
            "compile": config.compile,
            "adapters": config.adapters,
        }
        for name in filter(asked.get, asked):
            raise InputError(f"{name} does not apply to a speech model. Leave it out.", name)
        family = speech_family(config.checkpoint, None if config.context else _DEFAULT_CONTEXT)
        self._books = family.books
        sampler = partial(FrameSampler, family.books, _read_repeats(small_files(config.checkpoint)))
        super().__init__(replace(config, describe=lambda _: family, sampler=sampler, max_running=1), limits)

    def _room_after(self, parts: Parts) -> int:
        """The most frames that can follow. The last needs no place in the cache."""
        return self.context + 1 - sum(map(len, parts))

    def _start_frames(
        self,
        parts: Parts,
        draws: Draws,
        most: int,
        on_frame: Callable[[], object] = lambda: None,
        ignore_end: bool = False,
        finish: Callable[[np.ndarray], Any] = lambda frames: frames,
    ) -> Future[Any]:
        """What `finish` makes of up to `most` frames in the delay pattern. `on_frame` may raise to stop."""
        books = self._books
        frames = [np.full(books.count, books.begin, np.int32)]

        def accept(frame: np.ndarray) -> Any:
            if frame.min() < 0:
                raise not_finite(self.dtype)  # and so the request keeps its model alive
            frames.append(frame)
            on_frame()
            is_over = len(frames) == count or (books.is_last(frame) and not ignore_end)
            return finish(np.stack(frames)) if is_over else None

        count = min(most, self._room_after(parts))
        request = _FrameRequest([*parts, frames[0][None]], draws, count - 1, accept)
        self._worker.submit(request)
        return request.future


class _FrameRequest(Sequence):
    """Attention is causal, so each run of text or frames can take its own decoder."""

    def __init__(self, parts: Parts, draws: Draws, steps: int, accept: Callable[[np.ndarray], Any]) -> None:
        ids: list[int] = []
        media = []
        for part in parts:
            span = slice(len(ids), len(ids) + len(part))
            ids += part.tolist() if part.ndim == 1 else [0] * len(part)
            if part.ndim == 2:
                key = hashlib.sha256(part.tobytes()).digest()
                media.append(MediaItem(part.astype(np.int32), ImagePlan(len(part)), span, [span], key, 0))
        super().__init__(Prompt(ids, tuple(media), plain_positions(len(ids))), Sampling(), steps)
        self.cuts, self.shares_prefix = tuple(accumulate(map(len, parts[:-1]))), False
        self.draws, self.earlier = draws, np.concatenate([item.data for item in media])[:-1]
        self.future: Future[Any] = Future()
        self.future.set_running_or_notify_cancel()
        self._accept = accept

    @property
    def sequence(self) -> Sequence:
        return self

    def decoder_at(self, place: int) -> int:
        return int(place >= self.prompt_length or self.tokens[place] < 0)

    def accept(self, token: int, frame: np.ndarray) -> Any:
        return self._accept(frame)

    def send(self, outcome: Any) -> None:
        (self.future.set_exception if isinstance(outcome, Exception) else self.future.set_result)(outcome)


def small_files(checkpoint: Checkpoint) -> Files:
    return Files(checkpoint.name, Path(checkpoint.tokenizer.name_or_path))


def _read_repeats(files: Files) -> Repeats:
    """The original layout leaves these to its code, whose values are the defaults. null turns them off."""
    saved, usual = files.json("generation_config.json"), Repeats()
    window, limit = saved.get("ras_win_len", usual.window), saved.get("ras_win_max_num_repeat", usual.limit)
    if window is None or limit is None:
        return Repeats(window=0)
    try:
        return Repeats(
            whole_number("ras_win_len", window, 0, 4096),
            whole_number("ras_win_max_num_repeat", limit, 1, 4096),
        )
    except InputError as error:
        raise LoadError(f"In generation_config.json of {files.name}, {error}") from None
