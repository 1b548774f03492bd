"""/v1/chat/completions."""

import secrets
import string
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastlook._errors import InputError
from fastlook._server.protocol.calls import CallReader, Part
from fastlook._server.protocol.completion import Attachment, Choice, Completion, common_options, for_choice
from fastlook._server.protocol.envelope import TEXT_SLOT, Envelope, finite
from fastlook._server.protocol.requests import ChatRequest, ContentPart, Message
from fastlook._server.protocol.tools import offer_tools
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Answer, Model, Piece, TokenLogprob


def plan_chat(fields: dict[str, Any], model: "Model", settings: Settings) -> Completion:
    request = ChatRequest.read(fields)
    if request.top_logprobs and not request.logprobs:
        raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    attachments: list[Attachment] = []
    messages = [_message(each, f"messages[{i}]", attachments) for i, each in enumerate(request.messages)]
    options = common_options(request)
    options["max_tokens"] = request.max_completion_tokens or request.max_tokens
    options["logprobs"] = request.top_logprobs if request.logprobs else None
    options["max_image_tokens"] = request.max_image_tokens
    new_reader = offer_tools(request, messages, options, template_has_tools=model.supports_tools)

    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    envelope = Envelope(request, settings.served_name or model.name, id_prefix="chatcmpl", kind=kind)
    envelope.choices = [
        ChatWriter(envelope, i, new_reader() if new_reader else None) for i in range(request.n)
    ]
    choices = [Choice(messages, for_choice(options, i)) for i in range(request.n)]
    schema_field = "tools" if new_reader and request.tool_choice.is_forced else "response_format"
    names = {"prompt": "messages", "images": "messages", "json_schema": schema_field}
    return Completion(choices, attachments, request.stream, envelope, names, request.n)


def _message(message: Message, where: str, attachments: list[Attachment]) -> dict[str, Any]:
    """The library opens any path or URL in a message, so each is written anew from known fields."""
    if message.content is None and message.role not in ("assistant", "function"):
        raise InputError(f"{where}.content is missing.", f"{where}.content")
    parts = [
        _part(part, f"{where}.content[{i}]", attachments) for i, part in enumerate(message.content or ())
    ]
    return {
        "role": message.role,
        "content": parts or "",
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [call.model_dump() for call in (*message.tool_calls, message.function_call) if call],
    }


def _part(part: ContentPart, where: str, attachments: list[Attachment]) -> dict[str, Any]:
    if part.type in ("text", "refusal"):
        text = part.text if part.type == "text" else part.refusal
        if text is None:
            raise InputError(f"{where}.{part.type} is missing.", f"{where}.{part.type}")
        return {"type": "text", "text": text}
    if part.type == "file":
        if not part.file or not part.file.file_data:
            raise InputError(
                f"{where} has no file_data. The server stores no files, so send its bytes.", where
            )
        attachments.append(Attachment(as_data_url(part.file.file_data), where))
        return {"type": "image", "detail": part.file.detail}
    url = part.image_url.url if part.image_url else part.image or part.url
    if not url:
        raise InputError(f"{where} has no image. Put a data URL in image_url.url.", where)
    attachments.append(Attachment(url, where))
    return {"type": "image", "detail": part.image_url.detail if part.image_url else None}


def as_data_url(data: str) -> str:
    """Clients send a file either so or as bare base64."""
    return data if data[:5].lower() == "data:" else f"data:;base64,{data}"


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
