"""/v1/chat/completions."""

import secrets
import string
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastlook._errors import InputError
from fastlook._server.protocol.calls import CallReader, Part
from fastlook._server.protocol.completion import Choice, Completion
from fastlook._server.protocol.envelope import TEXT_SLOT, Envelope, finite
from fastlook._server.protocol.messages import rebuild_messages
from fastlook._server.protocol.options import common_options, for_choice
from fastlook._server.protocol.requests import ChatRequest
from fastlook._server.protocol.tools import offer_tools

if TYPE_CHECKING:
    from fastlook import Answer, Model, Piece, TokenLogprob


def plan_chat(body: bytes, model: "Model") -> Completion:
    request = ChatRequest.read(body)
    if request.top_logprobs and not request.logprobs:
        raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    messages, links = rebuild_messages(request.messages)
    options = common_options(request)
    options["max_tokens"] = request.max_completion_tokens or request.max_tokens
    options["logprobs"] = request.top_logprobs if request.logprobs else None
    options["max_image_tokens"] = request.max_image_tokens
    new_reader = offer_tools(request, messages, options, template_has_tools=model.supports_tools)

    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    envelope = Envelope(request, model.name, id_prefix="chatcmpl", kind=kind)
    choices = [
        Choice(
            messages, for_choice(options, i), ChatWriter(envelope, i, new_reader() if new_reader else None)
        )
        for i in range(request.n)
    ]
    schema_field = "tools" if new_reader and request.tool_choice.type != "auto" else "response_format"
    fields = {"prompt": "messages", "images": "messages", "json_schema": schema_field}
    return Completion(choices, links, request.stream, envelope, fields)


class ChatWriter:
    def __init__(self, envelope: Envelope, index: int, reader: CallReader | None) -> None:
        self._envelope = envelope
        self._index = index
        self._reader = reader
        self._calls = 0
        self._template = envelope.template(self._choice("delta", {"content": TEXT_SLOT}))

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def piece(self, piece: "Piece") -> bytes:
        if self._reader is None and not piece.logprobs:
            return self._template.fill(piece)
        delta = self._delta(self._reader.push(piece) if self._reader else [piece])
        return self._chunk(delta, piece.logprobs) if delta or piece.logprobs else b""

    def closing(self, answer: "Answer") -> bytes:
        held = self._delta(self._reader.finish(complete=_is_complete(answer))) if self._reader else None
        last = self._chunk({}, finish_reason=self._finish_reason(answer))
        return self._chunk(held) + last if held else last

    def whole(self, answer: "Answer") -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": answer.text, "refusal": None}
        if self._reader:
            parts = self._reader.push(answer.text) + self._reader.finish(complete=_is_complete(answer))
            delta = self._delta(parts)
            message["content"] = delta.get("content", None if self._calls else "")
            for call in delta.get("tool_calls", ()):
                del call["index"]
                message.setdefault("tool_calls", []).append(call)
        return self._choice("message", message, answer.logprobs or (), self._finish_reason(answer))

    def _delta(self, parts: Sequence[Part]) -> dict[str, Any]:
        content = ""
        calls: list[dict[str, Any]] = []
        for part in parts:
            if isinstance(part, str):
                content += part
            elif part.name is not None:
                function = {"name": part.name, "arguments": part.arguments}
                calls.append(
                    {"index": self._calls, "id": _call_id(), "type": "function", "function": function}
                )
                self._calls += 1
            elif calls:
                calls[-1]["function"]["arguments"] += part.arguments
            else:
                calls.append({"index": self._calls - 1, "function": {"arguments": part.arguments}})
        return {key: value for key, value in (("content", content), ("tool_calls", calls)) if value}

    def _finish_reason(self, answer: "Answer") -> str:
        return "tool_calls" if self._calls and _is_complete(answer) else answer.finish_reason

    def _chunk(
        self, delta: dict[str, Any], tokens: Sequence["TokenLogprob"] = (), finish_reason: str | None = None
    ) -> bytes:
        return self._envelope.chunk(self._choice("delta", delta, tokens, finish_reason))

    def _choice(
        self,
        key: str,
        body: dict[str, Any],
        tokens: Sequence["TokenLogprob"] = (),
        finish_reason: str | None = None,
    ) -> dict[str, Any]:
        scores = [_score(token) | {"top_logprobs": list(map(_score, token.top))} for token in tokens]
        logprobs = {"content": scores, "refusal": None} if scores else None
        return {"index": self._index, key: body, "logprobs": logprobs, "finish_reason": finish_reason}


def _is_complete(answer: "Answer") -> bool:
    return answer.finish_reason == "stop"


def _score(token: "TokenLogprob") -> dict[str, Any]:
    return {"token": token.text, "logprob": finite(token.logprob), "bytes": token.utf8}


def _call_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates accept when the id comes back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
