"""What surrounds the choices of a completion: its id, its usage and the framing of events."""

import json
import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from fastlook._server.errors import DONE, event
from fastlook._server.protocol.completion import Usage
from fastlook._server.protocol.requests import CommonRequest

if TYPE_CHECKING:
    from fastlook import Answer, Piece

TEXT_SLOT = "\0"  # stands for the text in `Envelope.template`
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def finite(logprob: float) -> float:
    return max(_LEAST_LOGPROB, logprob)


class TextTemplate:
    """An event that is built once. A token then costs one string escape."""

    def __init__(self, filled_with_slot: bytes) -> None:
        self._head, _, self._tail = filled_with_slot.rpartition(json.dumps(TEXT_SLOT).encode())

    def fill(self, text: str) -> bytes:
        return self._head + json.dumps(text).encode() + self._tail


class ChoiceWriter(Protocol):
    """Writes one answer, either as events (opening, pieces, closing) or whole."""

    def opening(self) -> bytes: ...

    def piece(self, piece: "Piece") -> bytes: ...

    def closing(self, answer: "Answer") -> bytes: ...

    def whole(self, answer: "Answer") -> dict[str, Any]: ...


class Envelope:
    """The `Writer` of chat and text completions."""

    def __init__(self, request: CommonRequest, model_name: str, *, id_prefix: str, kind: str) -> None:
        self.choices: list[ChoiceWriter] = []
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

    def opening(self, index: int) -> bytes:
        return self.choices[index].opening()

    def piece(self, index: int, piece: "Piece") -> bytes:
        return self.choices[index].piece(piece)

    def closing(self, index: int, answer: "Answer") -> bytes:
        return self.choices[index].closing(answer)

    def ending(self, usage: Usage) -> bytes:
        return event(self._with_usage([], usage)) + DONE if self._include_usage else DONE

    def whole(self, answers: Sequence["Answer"], usage: Usage) -> dict[str, Any]:
        choices = [choice.whole(answer) for choice, answer in zip(self.choices, answers, strict=True)]
        return self._with_usage(choices, usage)

    def _with_usage(self, choices: list[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        return {**self._fields, "choices": choices, "usage": counts}
