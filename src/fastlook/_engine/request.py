"""Turns one job's tokens into text, and decides when its answer is over."""

import time
from collections.abc import Callable

from fastlook._engine.answer import Answer, FinishReason, Piece, Timings, TokenLogprob
from fastlook._engine.reply import Reply
from fastlook._errors import FastlookError
from fastlook._prompt.detokenizer import Vocabulary
from fastlook._runtime.job import Job
from fastlook._runtime.sampler import Scores

Outcome = Answer | FastlookError
Event = Piece | Outcome


class Request:
    """`send` gets pieces if the request streams, and then exactly one outcome. It must not block."""

    def __init__(
        self,
        job: Job,
        reply: Reply,
        vocabulary: Vocabulary,
        started: float,
        send: Callable[[Event], None],
        streams: bool,
    ) -> None:
        self.job = job
        self.send = send
        self._vocabulary = vocabulary
        self._end_tokens = reply.end_tokens
        self._format = reply.answer_format
        self._streams = streams
        self._text = reply.text
        self._pieces: list[str] = []
        self._thoughts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._logprobs_sent = 0
        self._started = self._first_token_at = started

    def accept(self, token: int, scores: Scores | None) -> Answer | None:
        """Takes the token that was just appended to the job. Returns the answer if that ends it."""
        job = self.job
        if job.generated == 1:
            self._first_token_at = time.perf_counter()
        if scores:
            top = tuple(self._logprob(*candidate) for candidate in scores.top)
            self._logprobs.append(self._logprob(token, scores.chosen, top))
        if token in self._end_tokens:
            return self._finish("", "stop")
        if job.penalties is not None:
            job.penalties.record(token)
        if job.grammar:
            job.grammar.accept(token)
            if not job.grammar.binds:
                job.grammar = None
        text = self._text.push(token)
        if self._text.stopped or (job.grammar and job.grammar.complete):
            return self._finish(text, "stop")
        if len(job.tokens) == job.limit:
            return self._finish(text, "length")
        if self._text.thought:
            self._emit(self._text.take_thought(), is_reasoning=True)
        if text:
            self._emit(text)
        return None

    def _logprob(self, token: int, logprob: float, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        raw = self._vocabulary.token_bytes(token)
        return TokenLogprob(token, raw.decode(errors="replace"), logprob, tuple(raw), top)

    def _emit(self, text: str, is_reasoning: bool = False) -> None:
        (self._thoughts if is_reasoning else self._pieces).append(text)
        if self._streams:
            piece = Piece(text)
            if is_reasoning:
                piece.is_reasoning = True
            if self._logprobs:
                piece.logprobs = tuple(self._logprobs[self._logprobs_sent :])
                self._logprobs_sent = len(self._logprobs)
            self.send(piece)

    def _finish(self, text: str, reason: FinishReason) -> Answer:
        job, now = self.job, time.perf_counter()
        text += self._text.finish()
        if self._text.thought:
            self._emit(self._text.take_thought(), is_reasoning=True)
        if text or len(self._logprobs) > self._logprobs_sent:
            self._emit(text)
        text = "".join(self._pieces)
        if self._format and reason == "stop" and not self._text.stopped:
            self._format.check_finished(text)
        return Answer(
            text=text,
            token_ids=job.tokens[job.prompt_length :],
            prompt_tokens=job.prompt_length,
            cached_tokens=job.reused or 0,
            finish_reason="stop" if self._text.stopped else reason,
            timings=Timings(
                ttft_ms=1e3 * (self._first_token_at - self._started),
                decode_tok_s=(job.generated - 1) / max(now - self._first_token_at, 1e-9),
                total_ms=1e3 * (now - self._started),
            ),
            logprobs=None if job.sampling.logprobs is None else self._logprobs,
            acceptance_rate=job.accepted / job.drafted if job.drafted else None,
            reasoning="".join(self._thoughts) if self._text.has_thought else None,
        )
