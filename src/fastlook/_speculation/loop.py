"""The engine's loop with drafts, which it stops asking for while they do not pay."""

import warnings
from collections import defaultdict
from dataclasses import dataclass

from fastlook._engine.loop import Loop
from fastlook._engine.request import Outcome
from fastlook._errors import FastlookWarning
from fastlook._runtime.job import Job
from fastlook._runtime.runner import Runner
from fastlook._scheduling.scheduler import Chunk
from fastlook._speculation.drafter import Drafter

_CHECK_COST = 1.4  # of a step with drafts, in plain steps: more rows, and a host that cannot run ahead
_MOST_ROWS = 32  # beyond this a step's cost grows with its rows, and a batch already shares the weights
_MOST_CREDIT = 4.0
_LONGEST_PAUSE = 64


@dataclass
class Account:
    """What drafting has saved one job. Costs are estimates, not timings, so that runs repeat exactly."""

    credit: float = 1.0
    pause: int = 2
    resumes_at: int = 0  # in generated tokens

    def book(self, saved: float, generated: int) -> None:
        self.credit = min(self.credit + saved, _MOST_CREDIT)
        if saved > 0:
            self.pause = max(self.pause // 2, 2)
        elif self.credit < 0:
            self.credit, self.pause = 0.0, min(2 * self.pause, _LONGEST_PAUSE)
            self.resumes_at = generated + self.pause


class SpeculativeLoop(Loop):
    """A draft follows the newest token, so steps with drafts run one at a time. The others still overlap."""

    def __init__(self, runner: Runner, drafter: Drafter, tokens: int) -> None:
        super().__init__(runner)
        self._drafter: Drafter | None = drafter
        self._tokens = tokens
        self._accounts = defaultdict[Job, Account](Account)
        self._checking: dict[Job, tuple[int, float]] = {}  # generated tokens before the step, and its cost

    def warm_up(self) -> None:
        super().warm_up()
        if self._drafter:
            self._drafter.warm_up()

    def clear_caches(self) -> None:
        super().clear_caches()
        if self._drafter:
            self._drafter.clear_caches()

    def _schedule(self) -> list[Chunk[Job]]:
        self._settle_accounts()
        drafter, running = self._drafter, self._scheduler.running
        count = min(self._tokens, _MOST_ROWS // max(len(running), 1) - 1)
        due = [
            job for job in running if drafter and count > 0 and self._is_due(job) and drafter.may_guess(job)
        ]
        if not drafter or not due:
            return self._scheduler.schedule()
        self._deliver()
        room = {job: min(count, job.limit - len(job.tokens) - 1) for job in due if not job.finished}
        drafts = self._guess(drafter, {job: tokens for job, tokens in room.items() if tokens > 0})
        for job, draft in drafts.items():
            if job.grammar:
                del draft[job.grammar.allowed_prefix(draft) :]
            cost = (_CHECK_COST if draft else 1.1) + room[job] * drafter.token_cost
            self._checking[job] = job.generated, cost
        return self._scheduler.schedule(drafts)

    def _is_due(self, job: Job) -> bool:
        is_decoding = job.computed >= job.prompt_length and not job.trace
        return is_decoding and job.generated >= self._accounts[job].resumes_at

    def _settle_accounts(self) -> None:
        if self._checking:
            self._deliver()
        for job, (before, cost) in self._checking.items():
            if not job.finished:
                self._accounts[job].book(job.generated - before - cost, job.generated)
        self._checking.clear()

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
