"""What a model gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "repetition"]


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model, before temperature, penalties and constraints."""

    token_id: int
    text: str
    logprob: float
    utf8: tuple[int, ...]  # the token's bytes, which may be part of a character
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at this place, best first


@dataclass(frozen=True)
class Timings:
    ttft_ms: float  # from the call to the first token on the host
    decode_tok_s: float  # tokens after the first over the time that they took; 0 for a one-token answer
    total_ms: float


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]  # every generated token, the end token included
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that came from the prefix cache
    finish_reason: FinishReason
    timings: Timings
    logprobs: list[TokenLogprob] | None = None
    acceptance_rate: float | None = None  # the share of drafted tokens that were kept, if any was drafted
    reasoning: str | None = None  # the thoughts before `text`, if any were set apart
    prompt_logprobs: list[TokenLogprob | None] | None = None  # None for the first token, and for a picture's
    labels: dict[str, float] | None = None  # each one's probability, likeliest first

    def __str__(self) -> str:
        return self.text


class Piece(str):
    """A piece of streamed text. With `logprobs=`, it carries the tokens since the piece before."""

    logprobs: tuple[TokenLogprob, ...] = ()
    is_reasoning: bool = False  # part of `answer.reasoning` rather than of `answer.text`


@dataclass(frozen=True)
class Stats:
    """A model's load now, and its totals since it was loaded."""

    healthy: bool  # False once the model is closed or its engine has died
    running: int
    waiting: int
    cache_tokens: int  # what the KV cache holds at its present size
    cache_tokens_in_use: int  # held by running requests
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    image_cache_hits: int
    image_cache_misses: int
    preemptions: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
