"""Turns one sequence's tokens into text, and decides when its answer is over."""

import time
from collections.abc import Callable

from fastlook._engine.answer import Answer, FinishReason, Piece, Timings, TokenLogprob
from fastlook._engine.reply import Reply
from fastlook._errors import FastlookError
from fastlook._prompt.detokenizer import Vocabulary
from fastlook._prompt.thinking import closing_calls
from fastlook._runtime.readings import TokenReading
from fastlook._runtime.sampler import Scores
from fastlook._runtime.sequence import Sequence

Outcome = Answer | FastlookError
Event = Piece | Outcome


class Request:
    """`send` gets pieces if the request streams, and then exactly one outcome. It must not block."""

    def __init__(
        self,
        sequence: Sequence,
        reply: Reply,
        vocabulary: Vocabulary,
        started: float,
        send: Callable[[Event], None],
        streams: bool,
    ) -> None:
        self.sequence = sequence
        self.send = send
        self._vocabulary = vocabulary
        self._end_tokens = reply.end_tokens
        self._format = reply.answer_format
        self._cycles = reply.cycles
        self._may_call = reply.may_call
        self._streams = streams
        self._text = reply.text
        self._pieces: list[str] = []
        self._thoughts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._logprobs_sent = 0
        self._started = self._first_token_at = started

    def accept(self, token: int, scores: Scores | None) -> Answer | None:
        """Takes the token that was just appended to the sequence. Returns the answer if that ends it."""
        sequence = self.sequence
        if sequence.generated == 1:
            self._first_token_at = time.perf_counter()
        if scores:
            top = tuple(self._logprob(*candidate) for candidate in scores.top)
            self._logprobs.append(self._logprob(token, scores.chosen, top))
        if token in self._end_tokens:
            return self._finish("", "stop")
        if sequence.penalties is not None:
            sequence.penalties.record(token)
        if sequence.grammar:
            sequence.grammar.accept(token)
            if not sequence.grammar.binds:
                sequence.grammar = None
        self._text.may_stop = sequence.generated > sequence.sampling.min_tokens
        text = self._text.push(token)
        if self._text.stopped or (sequence.grammar and sequence.grammar.complete):
            return self._finish(text, "stop")
        if self._cycles and self._cycles.push(token):
            return self._finish(text, "repetition")
        if len(sequence.tokens) == sequence.limit:
            return self._finish(text, "length")
        if self._text.thought:
            self._emit(self._text.take_thought(), is_reasoning=True)
        if text:
            self._emit(text)
        return None

    def _logprob(self, token: int, logprob: float, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        raw = self._vocabulary.token_bytes(token)
        return TokenLogprob(token, raw.decode(errors="replace"), logprob, tuple(raw), top)

    def _prompt_logprobs(self) -> list[TokenLogprob | None] | None:
        sequence = self.sequence
        if not isinstance(sequence.reading, TokenReading):
            return None
        read = (
            self._logprob(token, logprob, tuple(self._logprob(*other) for other in top))
            for (token,), ((logprob,), top) in zip(
                sequence.reading.asked, sequence.reading.results(), strict=True
            )
        )
        return [
            None,
            *(next(read) if token >= 0 else None for token in sequence.tokens[1 : sequence.prompt_length]),
        ]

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
        sequence, now = self.sequence, time.perf_counter()
        text += self._text.finish()
        if self._text.thought:
            self._emit(self._text.take_thought(), is_reasoning=True)
        if self._may_call and reason == "stop" and not (text or any(self._pieces) or self._text.stopped):
            text = closing_calls("".join(self._thoughts))  # Qwen3.5 may call without closing its thoughts
        if text or len(self._logprobs) > self._logprobs_sent:
            self._emit(text)
        text = "".join(self._pieces)
        if self._format and reason == "stop" and not self._text.stopped:
            self._format.check_finished(text)
        return Answer(
            text=text,
            token_ids=sequence.tokens[sequence.prompt_length :],
            prompt_tokens=sequence.prompt_length,
            cached_tokens=sequence.reused or 0,
            finish_reason="stop" if self._text.stopped else reason,
            timings=Timings(
                ttft_ms=1e3 * (self._first_token_at - self._started),
                decode_tok_s=(sequence.generated - 1) / max(now - self._first_token_at, 1e-9),
                total_ms=1e3 * (now - self._started),
            ),
            logprobs=None if sequence.sampling.logprobs is None else self._logprobs,
            acceptance_rate=sequence.accepted / sequence.drafted if sequence.drafted else None,
            reasoning="".join(self._thoughts) if self._text.has_thought else None,
            prompt_logprobs=self._prompt_logprobs(),
        )
