"""Decides when to ask for drafts, and stops asking while they do not pay."""

import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from fastlook._engine.drafters import Drafter
from fastlook._errors import FastlookWarning
from fastlook._ops.reference import Ops
from fastlook._runtime.head_runner import MOST_ROWS
from fastlook._runtime.sequence import Sequence

_VERIFY_COST = 0.25  # what drafts add to a step, in plain steps
_WAIT_COST = 0.15  # of a host that cannot run ahead
_MOST_CREDIT = 4.0


@dataclass
class Account:
    """What drafting has saved one sequence. Costs are estimates, not timings, so that runs repeat exactly."""

    backoff: int = 2  # by which each pause is longer than the last
    longest_pause: int = 64
    credit: float = 1.0
    pause: int = 2
    resumes_at: int = 0  # in generated tokens
    accepted: int = 0  # as last booked
    expected: float = _MOST_CREDIT  # drafts accepted in a step, lately
    owed: dict[int, float] = field(default_factory=dict)  # what steps in flight cost above a plain one

    def charge(self, sequence: Sequence, cost: float) -> None:
        """For the step that is about to be launched."""
        self.owed[_steps_ended(sequence) + len(sequence.in_flight)] = cost

    def book(self, sequence: Sequence) -> None:
        """Settles the steps that have ended, and starts a pause if their drafts did not pay."""
        ended = [step for step in self.owed if step < _steps_ended(sequence)]
        saved = sequence.accepted - self.accepted - sum(map(self.owed.pop, ended))
        if ended:
            self.expected += ((sequence.accepted - self.accepted) / len(ended) - self.expected) / 3
        self.accepted, self.credit = sequence.accepted, min(self.credit + saved, _MOST_CREDIT)
        if saved > 0:
            self.pause = max(self.pause // 2, 2)
        elif self.credit < 0:
            self.credit = self.expected = 0.0
            if sequence.generated >= self.resumes_at:  # or this step was launched before the pause began
                self.pause = min(self.backoff * self.pause, self.longest_pause)
                self.resumes_at = sequence.generated + self.pause


def _steps_ended(sequence: Sequence) -> int:
    return sequence.generated - sequence.accepted


class Speculator(ABC):
    """Keeps each sequence's account."""

    def __init__(self, tokens: int, ops: Ops) -> None:
        self._tokens, self._ops = tokens, ops
        self.adapts = True  # or else it drafts all that it may, as a benchmark of its cost needs
        self._accounts = defaultdict[Sequence, Account](Account)

    @abstractmethod
    def propose(self, running: list[Sequence], wait: Callable[[], None]) -> dict[Sequence, list[int]]:
        """The next step's drafts. `wait` brings the tokens in flight to the host."""

    def settle(self, sequences: list[Sequence]) -> None:  # noqa: B027
        """Called between a step's launch and its sampling, with the sequence of each row that draws."""

    def follow(self, sequences: list[Sequence], running: int) -> None:  # noqa: B027
        """Called after the sampling."""

    def warm_up(self) -> None:  # noqa: B027
        """Called once, on the engine's thread."""

    def clear_caches(self) -> None:  # noqa: B027
        """Forgets what earlier requests left."""

    def forget(self, sequence: Sequence) -> None:
        self._accounts.pop(sequence, None)

    def _most_tokens(self, running: int) -> int:
        """A batch already shares the weights."""
        return min(self._tokens, MOST_ROWS // max(running, 1) - 1)

    def _is_due(self, sequence: Sequence) -> bool:
        if sequence.computed < sequence.prompt_length or sequence.trace or sequence.finished:
            return False
        account = self._accounts[sequence]
        account.book(sequence)
        return sequence.generated >= account.resumes_at or not self.adapts


class HostSpeculator(Speculator):
    """A draft follows a sequence's newest token. Either the host waits for that, or it is drafted too."""

    def __init__(self, drafter: Drafter, tokens: int, ops: Ops) -> None:
        super().__init__(tokens, ops)
        self.drafter = drafter

    def propose(self, running: list[Sequence], wait: Callable[[], None]) -> dict[Sequence, list[int]]:
        drafter, count = self.drafter, self._most_tokens(len(running))
        due = [each for each in running if count > 0 and self._is_due(each) and drafter.may_propose(each)]
        if not due:
            return {}
        # Only a short run's place can be settled on the device, and a grammar must first pass a draft.
        waits = not drafter.runs_ahead or count >= self._ops.short_run or any(each.grammar for each in due)
        if waits:
            wait()
        room = {each: min(count, each.limit - each.length - 1) for each in due if self._is_due(each)}
        try:
            drafts = drafter.propose(
                {each: each.length - len(each.tokens) + n for each, n in room.items() if n > 0}
            )
        except Exception as error:  # answers do not depend on it
            self._tokens = 0
            warnings.warn(
                f"The draft model failed ({error}), so this model goes on without drafts.",
                FastlookWarning,
                stacklevel=1,
            )
            return {}
        for sequence, proposed in drafts.items():
            draft = drafts[sequence] = _past_those_in_flight(sequence, proposed)[: room[sequence]]
            if sequence.grammar:
                del draft[sequence.grammar.allowed_prefix(draft) :]
            cost = bool(draft) * _VERIFY_COST + waits * _WAIT_COST + room[sequence] * drafter.token_cost
            self._accounts[sequence].charge(sequence, cost)
        return drafts

    def warm_up(self) -> None:
        self.drafter.warm_up()

    def clear_caches(self) -> None:
        self.drafter.clear_caches()

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self.drafter.forget(sequence)


def _past_those_in_flight(sequence: Sequence, proposed: list[int]) -> list[int]:
    """If `proposed` is right, a step in flight yields the tokens on which its draft agrees, and one more."""
    for draft in sequence.in_flight:
        proposed = proposed[sum(takewhile(bool, map(eq, draft, proposed))) + 1 :]
    return proposed
