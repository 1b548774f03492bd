"""What proposes the tokens that a step verifies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._engine.engine import Engine
from fastlook._errors import FastlookError, LoadError
from fastlook._prompt.prompt import translate
from fastlook._runtime.runner import Runner
from fastlook._runtime.sequence import Sequence


class Drafter(ABC):
    """A draft only ever saves time: a token is accepted when the model's own draw is the same one."""

    token_cost = 0.0  # of drafting one token, in steps of the model
    runs_ahead = False  # whether it is cheap enough to draft the tokens that are still in flight too

    @abstractmethod
    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many tokens for each sequence, to follow those that have reached the host."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""

    def may_propose(self, sequence: Sequence) -> bool:
        """Whether it is worth asking about the sequence, whose newest tokens may still be in flight."""
        return True

    def warm_up(self) -> None:  # noqa: B027
        """Called once, on the engine's thread."""

    def clear_caches(self) -> None:  # noqa: B027
        """Forgets what earlier requests left."""


class NgramDrafter(Drafter):
    """Proposes that what followed the last few tokens before will follow them again."""

    runs_ahead = True
    _LENGTHS = (4, 3, 2)

    def __init__(self) -> None:
        self._texts: dict[Sequence, str] = {}  # a character a token, so that the search runs in C

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._continuation(sequence, count) for sequence, count in counts.items()}

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    def may_propose(self, sequence: Sequence) -> bool:
        return self._match_end(sequence, self._LENGTHS[-1]) is not None

    def _match_end(self, sequence: Sequence, length: int) -> int | None:
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(
            [chr(max(token + 1, 0)) for token in sequence.tokens[len(text) :]]
        )
        start = text.rfind(text[-length:], 0, -1)
        return None if start < 0 else start + length

    def _continuation(self, sequence: Sequence, count: int) -> list[int]:
        end = next(filter(None, (self._match_end(sequence, length) for length in self._LENGTHS)), None)
        if end is None:
            return []
        following = (
            sequence.tokens[end : end + count] * count
        )  # a match near the end is a loop, and goes round
        return list(takewhile(lambda token: token >= 0, following[:count]))  # up to an image


class _Shadow(Sequence):
    """A request's sequence in the draft model's engine, and its own client there."""

    @property
    def sequence(self) -> Sequence:
        return self

    def accept(self, token: int, details: Any) -> None:
        """It stops at its `limit`, and stays."""

    def send(self, outcome: FastlookError) -> None:
        self.failure = outcome


class ModelDrafter(Drafter):
    """Drafts with a second engine. It draws with each request's noise, so sampled tokens often agree too."""

    def __init__(self, engine: Engine, target: Runner) -> None:
        self.engine, self._vocab_size = engine, target.decoder.config.vocab_size
        self.token_cost = engine.runner.decoder.weight_bytes / target.decoder.weight_bytes
        self._shadows: dict[Sequence, _Shadow] = {}

    def warm_up(self) -> None:
        self.engine.warm_up()

    def clear_caches(self) -> None:
        self.engine.clear_caches()

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.engine.cancel(shadow)

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        known = {sequence: self._catch_up(sequence, count) for sequence, count in counts.items()}
        while self.engine.turn():
            pass
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        for sequence, shadow in self._shadows.items():
            if shadow.failure:
                raise shadow.failure
            shadow.limit = 0  # idle until it is asked again
            if sequence in known:
                drafts[sequence] = list(takewhile(self._vocab_size.__gt__, shadow.tokens[known[sequence] :]))
        return drafts

    def _catch_up(self, sequence: Sequence, count: int) -> int:
        """Gives the shadow the answer so far in place of its own draft. Returns its length."""
        family = self.engine.runner.family
        if sequence not in self._shadows:
            shadow = _Shadow(translate(sequence.prompt, family), replace(sequence.sampling, logprobs=None), 0)
            shadow.penalties = None  # they could not be taken back with a rejected draft
            self.engine.add(self._shadows.setdefault(sequence, shadow))
        shadow, size = self._shadows[sequence], family.decoder.vocab_size
        answer = [token if token < size else 0 for token in sequence.tokens[sequence.prompt_length :]]
        tokens = shadow.tokens[: shadow.prompt_length] + answer
        if len(tokens) + count > self.engine.runner.plan.context:
            self.forget(sequence)
        else:
            self.engine.scheduler.rewrite(shadow, tokens, keep=shadow.prompt_length)
            shadow.limit = len(tokens) + count
        return len(tokens)


def check_vocabulary(draft: Checkpoint, target: Checkpoint) -> None:
    """Added tokens may differ: a vision model has more of them than the text model under it."""
    ours, theirs = (
        each.tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False) for each in (draft, target)
    )
    if ours != theirs:
        differing = len(dict(ours.items() ^ theirs.items()))
        raise LoadError(
            f"{draft.name} cannot draft for {target.name}: vocabularies differ in {differing:,} tokens. "
            'Choose a model with the same tokenizer, or draft="ngram" or "int4".'
        )
