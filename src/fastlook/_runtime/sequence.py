"""A request as the runner sees it."""

from copy import copy
from dataclasses import dataclass, field

from torch import Tensor

from fastlook._prompt.grammar import Grammar
from fastlook._prompt.prompt import Prompt
from fastlook._runtime.readings import Reading
from fastlook._runtime.sampling import Penalties, Sampling
from fastlook._scheduling.scheduler import Progress


@dataclass
class Trace:
    """Forces an answer's tokens, and keeps the logits that each would have been drawn from."""

    forced: list[int]
    logits: list[Tensor] = field(default_factory=list)


class Sequence(Progress):
    def __init__(
        self,
        prompt: Prompt,
        sampling: Sampling,
        max_tokens: int,
        grammar: Grammar | None = None,
        trace: Trace | None = None,
    ) -> None:
        super().__init__(
            tokens=_cache_identity(prompt), limit=len(prompt.token_ids) + max_tokens, media=prompt.media
        )
        if prompt.two_way:
            self.two_way = tuple(span for item in prompt.media for span in item.spans)
        self.prompt = prompt
        self.sampling = sampling
        self.grammar = grammar
        self.trace = trace
        self.reading: Reading | None = None
        self.writes = True  # or else only its reading is wanted, and its one token is dropped
        self.prompt_length = len(prompt.token_ids)
        self.position_shift = int(prompt.positions.max()) + 1 - self.prompt_length  # for generated tokens
        self.penalties = Penalties.of(sampling, prompt.text_ids())
        self.sampled_row = 0  # where its rows start in the last step's output
        self.failure: Exception | None = None  # why the token in flight must not be used
        self.finished = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def reusable(self) -> int:
        reading = self.reading
        return min(super().reusable, reading.places[0]) if reading and reading.places else super().reusable

    def branch(self, tokens: list[int], reading: Reading) -> "Sequence":
        """One that goes on with `tokens`. Neither may have been submitted, nor want more than one token."""
        other = copy(self)
        other.tokens, other.limit, other.trunk = self.tokens + tokens, self.limit + len(tokens), self
        other.features, other.in_flight, other.pages, other.reading = {}, [], [], reading
        self.is_awaited, other.is_awaited = True, False
        return other

    def decoder_at(self, place: int) -> int:
        """Which of the model's decoders reads a token."""
        return 0


def _cache_identity(prompt: Prompt) -> list[int]:
    """All images share one placeholder id, so the prefix cache gets each image's key in its place.

    The first row is enough, since a page is found through all before it, and a key is slow to hash.
    """
    tokens = list(prompt.token_ids)
    for image in prompt.media:
        for span in image.spans:
            tokens[span] = [-1] * (span.stop - span.start)
        tokens[image.start] -= int.from_bytes(image.key, "little")
    return tokens
