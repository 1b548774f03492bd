"""The figures of a loaded model, timed by a caller of the public API."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import torch

from fastlook._bench.workload import FOLLOW_UP, GREEDY, QUESTION, labels
from fastlook._engine.answer import Answer
from fastlook._engine.options import Options
from fastlook._errors import GenerationError

if TYPE_CHECKING:
    from fastlook._engine.model import Model

_SHORT_ANSWER = 8  # tokens, where only the first matters
_PROFILED_TOKENS = 32
_WARM_UP_REQUESTS = 8


@dataclass(frozen=True)
class TimedAnswer:
    """Seconds count from the call."""

    answer: Answer
    first_s: float
    second_s: float
    last_s: float

    @property
    def decode_tok_s(self) -> float:
        return (len(self.answer.token_ids) - 1) / (self.last_s - self.first_s)


def timed_answer(model: "Model", question: str, photo: bytes, tokens: int, options: Options) -> TimedAnswer:
    options = options | Options(max_tokens=tokens)
    start = time.perf_counter()
    with model.stream(question, [photo], **options) as stream:
        times = [time.perf_counter() - start for _ in stream]
        times.append(time.perf_counter() - start)
    answer = stream.answer
    assert answer is not None
    check_length(len(answer.token_ids), tokens)
    if len(times) == 1:
        raise GenerationError("The model wrote no text, so its first token cannot be timed.")
    return TimedAnswer(answer, times[0], times[1], times[-1])


def profile_every_thread() -> torch.profiler.profile:
    """The engine has its own, which the profiler would not otherwise follow."""
    return torch.profiler.profile(
        experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True)
    )


def check_length(written: int, tokens: int) -> None:
    if written != tokens:
        raise GenerationError(
            f"An answer ended after {written} of {tokens} tokens. "
            "Use a larger --context or a smaller --max-tokens."
        )


@dataclass(frozen=True)
class Meter:
    model: "Model"
    photos: Iterator[bytes]
    tokens: int
    runs: int

    def single_request(self, between_runs: Callable[[], None]) -> dict[str, float]:
        """The reference job. Each run is followed by a second question about its image."""
        firsts: list[TimedAnswer] = []
        seconds = []
        for _ in range(self.runs + 1):
            photo = next(self.photos)
            # The first round only warms up the follow-up's path.
            firsts.append(self.uncached(photo, self.tokens if firsts else _SHORT_ANSWER, GREEDY))
            seconds.append(timed_answer(self.model, FOLLOW_UP, photo, _SHORT_ANSWER, GREEDY))
            between_runs()
        return {
            "prompt_tokens": firsts[-1].answer.prompt_tokens,
            "ttft_ms": 1e3 * median(run.first_s for run in firsts[1:]),
            "decode_tok_s": median(run.decode_tok_s for run in firsts[1:]),
            "followup_ttft_ms": 1e3 * median(run.first_s for run in seconds[1:]),
            "followup_cached_tokens": seconds[-1].answer.cached_tokens,
        }

    def decode_rate(self, options: Options) -> float:
        self.uncached(next(self.photos), _SHORT_ANSWER, options)
        return median(
            self.uncached(next(self.photos), self.tokens, options).decode_tok_s for _ in range(self.runs)
        )

    def labels_ms(self, count: int) -> float:
        times = []
        for _ in range(self.runs + 1):  # the first only warms up
            photo = next(self.photos)
            self.model.clear_caches()
            start = time.perf_counter()
            self.model.classify(QUESTION, [photo], labels=labels(count))
            times.append(time.perf_counter() - start)
        return 1e3 * median(times[1:])

    def images_per_s(self, requests: int) -> float:
        self._answer_together(min(requests, _WARM_UP_REQUESTS), _SHORT_ANSWER)
        return requests / self._answer_together(requests, self.tokens // 2)

    def profile(self, trace: Path) -> None:
        """Writes a Chrome trace of one short request."""
        photo = next(self.photos)
        with profile_every_thread() as profiler:
            self.uncached(photo, min(self.tokens, _PROFILED_TOKENS), GREEDY)
        profiler.export_chrome_trace(str(trace))

    def uncached(self, photo: bytes, tokens: int, options: Options) -> TimedAnswer:
        self.model.clear_caches()
        run = timed_answer(self.model, QUESTION, photo, tokens, options)
        if run.answer.cached_tokens:
            raise GenerationError(
                f"{run.answer.cached_tokens} tokens of a timed request came from the cache."
            )
        return run

    def _answer_together(self, count: int, tokens: int) -> float:
        requests = [
            {"prompt": QUESTION, "images": [next(self.photos)], "max_tokens": tokens, **GREEDY}
            for _ in range(count)
        ]
        self.model.clear_caches()
        start = time.perf_counter()
        answers = self.model.generate_many(requests)
        seconds = time.perf_counter() - start
        for answer in answers:
            check_length(len(answer.token_ids), tokens)
        return seconds
