"""What surrounds the choices of a response: its id, its usage and the framing of events."""

import json
import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastlook._server.protocol.requests import CommonRequest

if TYPE_CHECKING:
    from fastlook import Answer

DONE = b"data: [DONE]\n\n"
TEXT_SLOT = "\0"  # stands for the text in `Envelope.template`
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def event(payload: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def finite(logprob: float) -> float:
    return max(_LEAST_LOGPROB, logprob)


class TextTemplate:
    """An event that is built once. A token then costs one string escape."""

    def __init__(self, filled_with_slot: bytes) -> None:
        self._head, _, self._tail = filled_with_slot.rpartition(json.dumps(TEXT_SLOT).encode())

    def fill(self, text: str) -> bytes:
        return self._head + json.dumps(text).encode() + self._tail


class Envelope:
    def __init__(self, request: CommonRequest, model_name: str, *, id_prefix: str, kind: str) -> None:
        self._answers_per_prompt = request.n
        self._include_usage = request.stream and request.stream_options.include_usage
        self._fields: dict[str, Any] = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model_name,
        }
        if self._include_usage:
            self._fields["usage"] = None

    def chunk(self, choice: dict[str, Any]) -> bytes:
        return event({**self._fields, "choices": [choice]})

    def template(self, choice: dict[str, Any]) -> TextTemplate:
        return TextTemplate(self.chunk(choice))

    def last_events(self, answers: Sequence["Answer"]) -> bytes:
        return event(self.whole([], answers)) + DONE if self._include_usage else DONE

    def whole(self, choices: list[dict[str, Any]], answers: Sequence["Answer"]) -> dict[str, Any]:
        # A prompt counts once however many answers it gets, and they do not count as each other's cache.
        n = self._answers_per_prompt
        groups = [answers[start : start + n] for start in range(0, len(answers), n)]
        prompt = sum(group[0].prompt_tokens for group in groups)
        cached = sum(min(answer.cached_tokens for answer in group) for group in groups)
        completion = sum(len(answer.token_ids) for answer in answers)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {**self._fields, "choices": choices, "usage": usage}
