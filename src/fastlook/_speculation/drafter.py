"""What guesses tokens, and the drafter that needs no model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import takewhile

from fastlook._runtime.job import Job


class Drafter(ABC):
    """A guess only ever saves time: a token is kept when the model's own draw is the same one."""

    token_cost = 0.0  # of guessing one token, in steps of the model
    guesses_ahead = False  # whether it is cheap enough to guess the tokens that are still in flight too

    @abstractmethod
    def guess(self, counts: Mapping[Job, int]) -> dict[Job, list[int]]:
        """Up to so many tokens for each job, to follow those that have reached the host."""

    @abstractmethod
    def forget(self, job: Job) -> None:
        """The job has ended."""

    def may_guess(self, job: Job) -> bool:
        """Whether it is worth asking about the job, whose newest tokens may still be in flight."""
        return True

    def warm_up(self) -> None:  # noqa: B027
        """Called once, on the engine's thread."""

    def clear_caches(self) -> None:  # noqa: B027
        """Forgets what earlier requests left."""


class NgramDrafter(Drafter):
    """Guesses that what followed the last few tokens before will follow them again."""

    guesses_ahead = True
    _LENGTHS = (4, 3, 2)

    def __init__(self) -> None:
        self._texts: dict[Job, str] = {}  # a character a token, so that the search runs in C

    def guess(self, counts: Mapping[Job, int]) -> dict[Job, list[int]]:
        return {job: self._continuation(job, count) for job, count in counts.items()}

    def forget(self, job: Job) -> None:
        self._texts.pop(job, None)

    def may_guess(self, job: Job) -> bool:
        return self._match_end(job, self._LENGTHS[-1]) is not None

    def _match_end(self, job: Job, length: int) -> int | None:
        text = self._texts.get(job, "")
        text = self._texts[job] = text + "".join(
            [chr(max(token + 1, 0)) for token in job.tokens[len(text) :]]
        )
        start = text.rfind(text[-length:], 0, -1)
        return None if start < 0 else start + length

    def _continuation(self, job: Job, count: int) -> list[int]:
        end = next(filter(None, (self._match_end(job, length) for length in self._LENGTHS)), None)
        if end is None:
            return []
        following = job.tokens[end : end + count] * count  # a match near the end is a loop, and goes round
        return list(takewhile(lambda token: token >= 0, following[:count]))  # up to an image
