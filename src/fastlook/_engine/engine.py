"""The one loop that generates: encode, schedule, launch, and hand out the tokens of the step before."""

from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

import torch

from fastlook._engine.answer import Stats
from fastlook._engine.failures import explain, not_finite, out_of_memory
from fastlook._errors import GenerationError
from fastlook._ops.types import PAGE_SIZE
from fastlook._runtime.runner import Runner
from fastlook._runtime.sampler import StepOutput
from fastlook._runtime.sequence import Sequence
from fastlook._scheduling.pages import PagePool
from fastlook._scheduling.scheduler import Chunk, Scheduler

if TYPE_CHECKING:
    from fastlook._engine.speculator import Speculator


class Client(Protocol):
    """Whoever waits for a sequence: a request for text or for sound, or a drafter."""

    @property
    def sequence(self) -> Sequence: ...

    def accept(self, token: int, details: Any, /) -> Any:
        """Takes the token that was just appended. A result ends the sequence, and is sent as its outcome."""

    def send(self, outcome: Any, /) -> None:
        """Called once, with a result or a `FastlookError`. It must not block."""


class Engine:
    """Belongs to one thread; only `stats` may be called from another."""

    def __init__(self, runner: Runner, speculator: "Speculator | None" = None) -> None:
        self.runner, self.speculator = runner, speculator
        groups = enumerate(zip(runner.cache.pages, runner.decoder.config.reaches, strict=True))
        pools = [PagePool(group, pages, runner.grow_cache, *reach) for group, (pages, reach) in groups]
        self.scheduler = Scheduler[Sequence](
            pools,
            PAGE_SIZE,
            runner.plan.max_running,
            runner.plan.chunk_rows,
            runner.plan.lookahead,
            runner.plan.mixed_rows,
        )
        self._clients: dict[Sequence, Client] = {}
        self._in_flight: StepOutput | None = None
        self._totals = Counter[str]()

    @property
    def idle(self) -> bool:
        return not self._clients and not self._in_flight

    def warm_up(self) -> None:
        self.runner.warm_up()
        if self.speculator:
            self.speculator.warm_up()

    def add(self, client: Client) -> None:
        self._clients[client.sequence] = client
        self.scheduler.add(client.sequence)

    def cancel(self, client: Client) -> None:
        if client.sequence in self._clients:
            self._end(client.sequence, GenerationError("The request was cancelled."))

    def clear_caches(self, shrink: bool = True) -> None:
        self.scheduler.forget_prefixes(list(self.runner.plan.first_pages) if shrink else None)
        for pool in self.scheduler.pools:
            self.runner.resize_cache(pool.group, pool.size)
        if self.runner.media:
            self.runner.media.clear()
        self.runner.unpacked.clear()
        if self.speculator:
            self.speculator.clear_caches()

    def close(self, reason: str) -> None:
        """Fails every request without trusting the scheduler's state."""
        while self._clients:
            sequence, client = self._clients.popitem()
            sequence.finished, sequence.features = True, {}  # its stream may outlive the model
            client.send(GenerationError(reason))
        with suppress(RuntimeError):  # the device is lost
            self._synchronize()
        if self.runner.group:
            self.runner.group.close()

    def turn(self) -> bool:
        """Launches step N + 1 before reading step N, so the device has work while the host has its own.

        Sampling comes last: by then each sequence's earlier tokens are known, as penalties and grammars need.
        Returns whether there was anything to do.
        """
        is_busy = self._encode() or self._in_flight is not None
        drafts = self.speculator.propose(self.scheduler.running, self._deliver) if self.speculator else None
        self.scheduler.admits = not self.runner.cache.is_overdrawn  # a loan can be repaid once nothing runs
        chunks = self.scheduler.schedule(drafts)
        if not chunks and not is_busy and not self.scheduler.running and self._clients:
            if self.runner.cache.is_overdrawn:
                self.clear_caches()
                return True
            self._end(self.scheduler.waiting[0], out_of_memory(self.runner.ops.device))
        try:
            if copies := self.scheduler.take_copies():
                self.runner.copy_pages(copies)
            logits, sequences = self.runner.forward(chunks) if chunks else (None, [])
            self._deliver()
            if self.speculator:
                self.speculator.settle(sequences)
            if logits is not None:
                self._in_flight = self.runner.sample(logits, sequences)
            if self.speculator:
                self.speculator.follow(sequences, len(self.scheduler.running))
        except Exception as error:
            self._recover(chunks, error)
        if not self.runner.runs_ahead:
            self._deliver()
        return is_busy or bool(chunks)

    def stats(self, healthy: bool) -> Stats:
        media, group, scheduler = self.runner.media, self.runner.group, self.scheduler
        return Stats(
            healthy=healthy and (group is None or group.is_whole),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_tokens=max(pool.size - 1 for pool in scheduler.pools) * PAGE_SIZE,
            cache_tokens_in_use=max(pool.held for pool in scheduler.pools) * PAGE_SIZE,
            prompt_tokens=self._totals["prompt"],
            cached_tokens=self._totals["cached"],
            generated_tokens=self._totals["generated"],
            image_cache_hits=media.hits if media and self.runner.family.vision else 0,
            image_cache_misses=media.misses if media and self.runner.family.vision else 0,
            preemptions=scheduler.preemptions,
            drafted_tokens=self._totals["drafted"],
            accepted_tokens=self._totals["accepted"],
        )

    def _encode(self) -> bool:
        if not self.runner.media:
            return False
        budget, rows = self.runner.plan.encoder_budget, self.runner.plan.mixed_rows
        if rows and self.scheduler.is_decoding:
            budget = min(budget, 6 * rows)
        wanted = self.scheduler.schedule_media(budget)
        self.runner.media.advance(wanted, budget)
        for sequence, _ in wanted:
            if sequence.failure and not sequence.finished:
                self._synchronize()
                self._end(sequence, explain(sequence.failure, self.runner.ops.device))
        return bool(wanted)

    def _deliver(self) -> None:
        output, self._in_flight = self._in_flight, None
        if output is None:
            return
        results = output.results()
        if self.runner.group:
            self.runner.group.check()
        for sequence, first_row, tokens in results:
            if sequence.finished:
                continue
            drafted, count = len(sequence.in_flight[0]), self.scheduler.settle(sequence, len(tokens) - 1)
            if drafted:
                self._totals.update(drafted=drafted, accepted=count - 1)
            for row, token in enumerate(tokens[:count], first_row):
                if (outcome := self._append(sequence, token, output, row)) is not None:
                    self._end(sequence, outcome)
                    if token < 0:
                        self.clear_caches(shrink=False)  # they may hold the same NaNs
                    break

    def _append(self, sequence: Sequence, token: int, output: StepOutput, row: int) -> Any:
        if sequence.failure:
            return explain(sequence.failure, self.runner.ops.device)
        if token < 0:
            return not_finite(self.runner.ops.dtype)
        sequence.tokens.append(token)
        self._totals["generated"] += sequence.writes
        if sequence.generated == 1:
            self._totals.update(prompt=sequence.prompt_length, cached=sequence.reused or 0)
        try:
            return self._clients[sequence].accept(token, output.details(row))
        except Exception as error:
            return explain(error, self.runner.ops.device)

    def _end(self, sequence: Sequence, outcome: Any) -> None:
        sequence.finished, sequence.features = True, {}
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.forget(sequence)
        client = self._clients.pop(sequence)
        if self.runner.media and not self._clients:
            self.runner.media.advance([], 0)
        client.send(outcome)

    def _synchronize(self) -> None:
        if self.runner.ops.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # raises if the device is lost, which ends the engine

    def _recover(self, chunks: list[Chunk[Sequence]], error: Exception) -> None:
        self._synchronize()
        if not chunks:
            raise error
        self._deliver()
        self.scheduler.retry(chunks)
        self.clear_caches(shrink=False)
        if len(chunks) == 1 and not chunks[0].sequence.finished:
            self._end(chunks[0].sequence, explain(error, self.runner.ops.device))
