"""Speculation with a head, which drafts on the device right behind each step.

The host packs the next step with references to those drafts. It needs their values only to sample that step,
for penalties and grammars, and by then they have arrived.
"""

import math
from collections.abc import Callable
from itertools import takewhile
from statistics import fmean

from fastlook._engine.speculator import Account, Speculator
from fastlook._ops.types import NO_DRAFT
from fastlook._runtime.runner import Runner
from fastlook._runtime.sampler import StepOutput
from fastlook._runtime.sequence import Sequence

# In plain steps. Each row of a mixture reads other experts.
_DRAFT_COST, _EXPERTS_DRAFT_COST = 0.12, 0.35


class HeadSpeculator(Speculator):
    def __init__(self, runner: Runner, tokens: int) -> None:
        super().__init__(tokens, runner.ops)
        self._runner = runner
        # A head does about as well all through an answer, so one that keeps failing is seldom tried.
        self._accounts.default_factory = lambda: Account(backoff=4, longest_pause=128)
        self._cost = _EXPERTS_DRAFT_COST if runner.decoder.config.experts else _DRAFT_COST
        self._references: dict[Sequence, list[int]] = {}
        self._arriving: tuple[StepOutput, int] | None = None  # with the place of its first token

    def follow(self, sequences: list[Sequence], running: int) -> None:
        count = self._most_tokens(running)
        due = [each for each in dict.fromkeys(sequences) if count > 0 and self._is_due(each)]
        due = [each for each in due if each.in_flight and each.length + 1 < each.limit]
        if self.adapts:  # after a pause, one step tries and the next waits for its result
            due = [each for each in due if self._accounts[each].credit or not self._accounts[each].owed]
        if due and self.adapts:
            count = min(count, math.ceil(fmean(self._accounts[each].expected for each in due) + 0.75))
        if launched := self._runner.draft(due, count):
            drafts, first = launched
            self._arriving = (
                StepOutput([], [drafts], [self._ops.download(drafts.flatten())], lambda _: None),
                first,
            )
            for place, sequence in enumerate(due):
                self._references[sequence] = [
                    -1 - first - place - at * drafts.shape[1] for at in range(count)
                ]
                self._accounts[sequence].charge(sequence, count * self._cost)

    def propose(self, running: list[Sequence], wait: Callable[[], None]) -> dict[Sequence, list[int]]:
        references, self._references = self._references, {}
        if any(len(draft) >= self._ops.short_run for draft in references.values()):
            wait()  # only a short run's place can be settled on the device
        return references

    def settle(self, sequences: list[Sequence]) -> None:
        arriving, self._arriving = self._arriving, None
        if arriving is None:
            return
        tokens, first = arriving[0].tokens(), arriving[1]
        for sequence in dict.fromkeys(sequences):
            if sequence.in_flight and (draft := sequence.in_flight[-1]):
                valid = list(
                    takewhile(lambda token: token >= 0, (tokens[-1 - each - first] for each in draft))
                )
                if sequence.grammar and not sequence.finished:
                    del valid[sequence.grammar.allowed_prefix(valid) :]
                draft[:] = valid + [NO_DRAFT] * (len(draft) - len(valid))
