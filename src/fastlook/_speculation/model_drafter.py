"""Guesses with a second model, which has its own runner, scheduler and cache."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from fastlook._engine.loop import scheduler_for
from fastlook._models.family import Family
from fastlook._runtime.job import Job
from fastlook._runtime.runner import Runner
from fastlook._runtime.sampler import Samples
from fastlook._speculation.draft_prompt import translate
from fastlook._speculation.drafter import Drafter


class ModelDrafter(Drafter):
    """Each job has a shadow here. It draws with the job's own noise, so sampled tokens often agree too."""

    def __init__(self, runner: Runner, family: Family, target: Family, token_cost: float) -> None:
        self.token_cost = token_cost
        self._runner, self._family, self._target = runner, family, target
        self._scheduler = scheduler_for(runner)
        self._shadows: dict[Job, Job] = {}

    def warm_up(self) -> None:
        self._runner.warm_up()

    def clear_caches(self) -> None:
        self._scheduler.pool.forget_prefixes()
        if self._runner.features:
            self._runner.features.clear()

    def forget(self, job: Job) -> None:
        if shadow := self._shadows.pop(job, None):
            self._scheduler.remove(shadow)

    def guess(self, counts: Mapping[Job, int]) -> dict[Job, list[int]]:
        known = {job: self._catch_up(job, count) for job, count in counts.items()}
        self._run()
        for shadow in self._shadows.values():
            shadow.limit = 0  # idle until it is asked again
        size = self._target.decoder.vocab_size
        return {job: [] for job in counts} | {
            job: list(takewhile(lambda token: token < size, self._shadows[job].tokens[length:]))
            for job, length in known.items()
            if job in self._shadows
        }

    def _catch_up(self, job: Job, count: int) -> int:
        """Gives the shadow the job's answer so far in place of its own guesses. Returns its length."""
        shadow = self._shadows.get(job)
        if shadow is None:
            prompt = translate(job.prompt, self._family)
            shadow = Job(prompt, replace(job.sampling, logprobs=None), 0, None, None)
            shadow.penalties = None  # they could not be taken back with a wrong guess
            self._shadows[job] = shadow
            self._scheduler.add(shadow)
        size = self._family.decoder.vocab_size
        answer = [token if token < size else 0 for token in job.tokens[job.prompt_length :]]
        tokens = shadow.tokens[: shadow.prompt_length] + answer
        if len(tokens) + count > self._runner.plan.context:
            self.forget(job)
        else:
            self._scheduler.rewrite(shadow, tokens, keep=shadow.prompt_length)
            shadow.limit = len(tokens) + count
        return len(tokens)

    def _run(self) -> None:
        """The engine's turn, with its overlap, until every shadow is at its limit."""
        in_flight: Samples | None = None
        while (chunks := self._scheduler.schedule()) or in_flight:
            logits, jobs = self._runner.forward(chunks) if chunks else (None, [])
            for shadow, token in zip(in_flight.jobs, in_flight.tokens(), strict=True) if in_flight else ():
                self._scheduler.append(shadow, max(token, 0))
            in_flight = None if logits is None else self._runner.sample(logits, jobs)
