"""One turn of the engine: schedule, launch, and hand out the tokens of the step before."""

from collections import Counter
from functools import partial

import torch

from fastlook._engine.answer import Stats
from fastlook._engine.failures import explain, is_out_of_memory, not_finite, out_of_memory
from fastlook._engine.request import Outcome, Request
from fastlook._errors import GenerationError
from fastlook._ops.types import PAGE_SIZE
from fastlook._runtime.job import Job
from fastlook._runtime.runner import Runner
from fastlook._runtime.sampler import Samples
from fastlook._scheduling.pages import PagePool
from fastlook._scheduling.scheduler import Chunk, Scheduler


class Loop:
    """Belongs to the engine's thread; only `stats` may be called from another."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._scheduler = scheduler_for(runner)
        self._pool = self._scheduler.pool
        self._requests: dict[Job, Request] = {}
        self._in_flight: Samples | None = None
        self._totals = Counter[str]()

    @property
    def idle(self) -> bool:
        return not self._requests and not self._in_flight

    def warm_up(self) -> None:
        self.runner.warm_up()

    def add(self, request: Request) -> None:
        self._requests[request.job] = request
        self._scheduler.add(request.job)

    def cancel(self, request: Request) -> None:
        if request.job in self._requests:
            self._end(request.job, GenerationError("The request was cancelled."))

    def clear_caches(self) -> None:
        self._pool.forget_prefixes()
        if self.runner.features:
            self.runner.features.clear()

    def abandon(self, reason: str) -> None:
        """Fails every request without trusting the scheduler's state."""
        while self._requests:
            job, request = self._requests.popitem()
            job.finished = True
            job.features.clear()  # its stream may outlive the model
            request.send(GenerationError(reason))

    def turn(self) -> None:
        """Launches step N + 1 before reading step N, so the device has work while the host has its own.

        Sampling comes last: by then each job's earlier tokens are known, as penalties and grammars need.
        """
        chunks = self._schedule()
        if not chunks and not self._in_flight and not self._scheduler.running and self._requests:
            self._end(self._scheduler.waiting[0], out_of_memory(self.runner.ops.device))
        try:
            logits, jobs = self.runner.forward(chunks) if chunks else (None, [])
            self._deliver()
            if logits is not None:
                self._in_flight = self.runner.sample(logits, jobs)
        except Exception as error:
            self._recover(chunks, error)
        if not self.runner.runs_ahead:
            self._deliver()

    def stats(self, healthy: bool) -> Stats:
        features = self.runner.features
        return Stats(
            healthy=healthy,
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            cache_tokens=(self._pool.size - 1) * PAGE_SIZE,
            cache_tokens_in_use=self._pool.held * PAGE_SIZE,
            prompt_tokens=self._totals["prompt"],
            cached_tokens=self._totals["cached"],
            generated_tokens=self._totals["generated"],
            image_cache_hits=features.hits if features else 0,
            image_cache_misses=features.misses if features else 0,
            preemptions=self._scheduler.preemptions,
        )

    def _schedule(self) -> list[Chunk[Job]]:
        return self._scheduler.schedule()

    def _deliver(self) -> None:
        samples, self._in_flight = self._in_flight, None
        if samples is None:
            return
        settled = None  # a job whose remaining rows follow a wrong guess
        for row, (job, token) in enumerate(zip(samples.jobs, samples.tokens(), strict=True)):
            if job.finished or job is settled:
                continue
            if job.failure:
                self._end(job, explain(job.failure, self.runner.ops.device))
                continue
            if token < 0:
                self._end(job, not_finite(self.runner.ops.dtype))
                self.clear_caches()  # they may hold the same NaNs
                continue
            if not self._scheduler.append(job, token):
                settled = job
            self._totals["generated"] += 1
            if job.generated == 1:
                self._totals.update(prompt=job.prompt_length, cached=job.reused or 0)
            count = job.sampling.logprobs
            outcome: Outcome | None
            try:
                outcome = self._requests[job].accept(
                    token, None if count is None else samples.scores(row, count)
                )
            except Exception as error:
                outcome = explain(error, self.runner.ops.device)
            if outcome:
                self._end(job, outcome)

    def _end(self, job: Job, outcome: Outcome) -> None:
        job.finished = True
        job.features.clear()
        self._scheduler.remove(job)
        self._requests.pop(job).send(outcome)

    def _recover(self, chunks: list[Chunk[Job]], error: Exception) -> None:
        if self.runner.ops.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # raises if the device is lost, which ends the engine
        if not chunks:
            raise error
        self._deliver()
        self._scheduler.retry(chunks)
        self.clear_caches()
        if len(chunks) == 1 and not chunks[0].sequence.finished:
            self._end(chunks[0].sequence, explain(error, self.runner.ops.device))


def scheduler_for(runner: Runner) -> Scheduler[Job]:
    pool = PagePool(runner.cache.pages, partial(_grow_cache, runner))
    return Scheduler(pool, PAGE_SIZE, runner.plan.max_running, runner.plan.chunk_rows)


def _grow_cache(runner: Runner, wanted: int) -> int:
    """Requests can wait for pages, so a lack of memory here need not end anything."""
    try:
        return runner.grow_cache(wanted)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return runner.cache.pages
