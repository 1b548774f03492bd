"""The engine's loop with drafts, which it stops asking for while they do not pay."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from fastlook._engine.loop import Loop
from fastlook._engine.request import Outcome
from fastlook._errors import FastlookWarning
from fastlook._runtime.job import Job
from fastlook._runtime.runner import Runner
from fastlook._scheduling.scheduler import Chunk
from fastlook._speculation.drafter import Drafter

_CHECK_COST = 0.25  # what drafts add to a step, in plain steps
_WAIT_COST = 0.15  # of a host that cannot run ahead
_MOST_ROWS = 32  # beyond this a step's cost grows with its rows, and a batch already shares the weights
_MOST_CREDIT = 4.0
_LONGEST_PAUSE = 64


@dataclass
class Account:
    """What drafting has saved one job. Costs are estimates, not timings, so that runs repeat exactly."""

    credit: float = 1.0
    pause: int = 2
    resumes_at: int = 0  # in generated tokens
    accepted: int = 0  # as last booked
    owed: dict[int, float] = field(default_factory=dict)  # what steps in flight cost above a plain one

    def charge(self, job: Job, cost: float) -> None:
        """For the step that is about to be launched."""
        self.owed[_steps_ended(job) + len(job.in_flight)] = cost

    def book(self, job: Job) -> None:
        """Settles the steps that have ended, and starts a pause if their guesses did not pay."""
        ended = [step for step in self.owed if step < _steps_ended(job)]
        saved = job.accepted - self.accepted - sum(map(self.owed.pop, ended))
        self.accepted, self.credit = job.accepted, min(self.credit + saved, _MOST_CREDIT)
        if saved > 0:
            self.pause = max(self.pause // 2, 2)
        elif self.credit < 0:
            self.credit = 0.0
            if job.generated >= self.resumes_at:  # or this step was launched before the pause began
                self.pause = min(2 * self.pause, _LONGEST_PAUSE)
                self.resumes_at = job.generated + self.pause


def _steps_ended(job: Job) -> int:
    return job.generated - job.accepted


class SpeculativeLoop(Loop):
    """A draft follows a job's newest token. Either the host waits for that token, or it is guessed too."""

    def __init__(self, runner: Runner, drafter: Drafter, tokens: int) -> None:
        super().__init__(runner)
        self._drafter: Drafter | None = drafter
        self._tokens = tokens
        self._accounts = defaultdict[Job, Account](Account)

    def warm_up(self) -> None:
        super().warm_up()
        if self._drafter:
            self._drafter.warm_up()

    def clear_caches(self) -> None:
        super().clear_caches()
        if self._drafter:
            self._drafter.clear_caches()

    def _schedule(self) -> list[Chunk[Job]]:
        drafter, running = self._drafter, self._scheduler.running
        count = min(self._tokens, _MOST_ROWS // max(len(running), 1) - 1)
        due = [
            job for job in running if drafter and count > 0 and self._is_due(job) and drafter.may_guess(job)
        ]
        if not drafter or not due:
            return self._scheduler.schedule()
        # Only a short run's place can be settled on the device, and a grammar must first pass a draft.
        can_run_ahead = drafter.guesses_ahead and count < self.runner.ops.short_run
        waits = not can_run_ahead or any(job.grammar for job in due)
        if waits:
            self._deliver()
        room = {job: min(count, job.limit - job.length - 1) for job in due if self._is_due(job)}
        asked = {job: job.length - len(job.tokens) + tokens for job, tokens in room.items() if tokens > 0}
        drafts = {}
        for job, guessed in self._guess(drafter, asked).items():
            draft = drafts[job] = _past_those_in_flight(job, guessed)[: room[job]]
            if job.grammar:
                del draft[job.grammar.allowed_prefix(draft) :]
            cost = bool(draft) * _CHECK_COST + waits * _WAIT_COST + room[job] * drafter.token_cost
            self._accounts[job].charge(job, cost)
        return self._scheduler.schedule(drafts)

    def _is_due(self, job: Job) -> bool:
        if job.computed < job.prompt_length or job.trace or job.finished:
            return False
        account = self._accounts[job]
        account.book(job)
        return job.generated >= account.resumes_at

    def _guess(self, drafter: Drafter, counts: dict[Job, int]) -> dict[Job, list[int]]:
        try:
            return drafter.guess(counts)
        except Exception as error:  # answers do not depend on it
            self._drafter = None
            message = f"The draft model failed ({error}), so this model goes on without drafts."
            warnings.warn(message, FastlookWarning, stacklevel=1)
            return {}

    def _end(self, job: Job, outcome: Outcome) -> None:
        self._accounts.pop(job, None)
        if self._drafter:
            self._drafter.forget(job)
        super()._end(job, outcome)


def _past_those_in_flight(job: Job, guessed: list[int]) -> list[int]:
    """If `guessed` is right, a step in flight yields the tokens on which its draft agrees, and one more."""
    for draft in job.in_flight:
        kept = sum(1 for _ in takewhile(bool, map(eq, draft, guessed)))
        guessed = guessed[kept + 1 :]
    return guessed
