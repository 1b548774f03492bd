"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastlook._errors import InputError
from fastlook._server.protocol.calls import CallReader, Part
from fastlook._server.protocol.completion import Completion, new_call_id
from fastlook._server.protocol.conversation import Transcript, read_conversation
from fastlook._server.protocol.envelope import TEXT_SLOT, Envelope, finite
from fastlook._server.protocol.requests import ChatRequest, ContentPart, Message
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Answer, Model, Piece, TokenLogprob


def plan_chat(fields: dict[str, Any], model: "Model", settings: Settings) -> Completion:
    request, transcript = ChatRequest.read(fields), Transcript()
    if not request.messages:
        raise InputError("messages needs at least one message.", "messages")
    for number, message in enumerate(request.messages):
        add_message(transcript, message, f"messages[{number}]")
    conversation = read_conversation(request, transcript, {}, model, settings)
    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    envelope = Envelope(request, settings.served_name or model.name, id_prefix="chatcmpl", kind=kind)
    envelope.choices = [ChatWriter(envelope, index, conversation.new_reader()) for index in range(request.n)]
    return conversation.completion(envelope)


def add_message(transcript: Transcript, message: Message, where: str) -> None:
    if message.content is None and message.role not in ("assistant", "function"):
        raise InputError(f"{where}.content is missing.", f"{where}.content")
    thoughts = message.reasoning if isinstance(message.reasoning, str) else None
    transcript.begin(
        message.role,
        name=message.name,
        tool_call_id=message.tool_call_id,
        tool_calls=[call.model_dump() for call in (*message.tool_calls, message.function_call) if call],
        reasoning_content=message.reasoning_content or thoughts,
    )
    add_parts(transcript, message.content or (), where)


def add_parts(transcript: Transcript, parts: Sequence[ContentPart], where: str) -> None:
    for number, part in enumerate(parts):
        place = f"{where}.content[{number}]"
        if part.type in ("text", "refusal"):
            if (text := getattr(part, part.type)) is None:
                raise InputError(f"{place}.{part.type} is missing.", f"{place}.{part.type}")
            transcript.add_text(text, even_empty=True)
        elif part.type in ("video_url", "video"):
            url = part.video_url.url if part.video_url else part.video or part.url
            transcript.add_attachment(place, url=url, is_video=True)
        elif part.file:
            transcript.add_attachment(place, data=part.file.file_data, detail=part.file.detail)
        elif part.image_url:
            transcript.add_attachment(place, url=part.image_url.url, detail=part.image_url.detail)
        else:
            transcript.add_attachment(place, url=part.image or part.url)


class ChatWriter:
    def __init__(self, envelope: Envelope, index: int, reader: CallReader | None) -> None:
        self._envelope = envelope
        self._index = index
        self._reader = reader
        self._calls = 0
        self._template = envelope.template(self._choice("delta", {"content": TEXT_SLOT}))
        self._thought = envelope.template(self._choice("delta", {"reasoning_content": TEXT_SLOT}))

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def piece(self, piece: "Piece") -> bytes:
        if piece.is_reasoning:
            if not piece.logprobs:
                return self._thought.fill(piece)
            return self._chunk({"reasoning_content": piece}, piece.logprobs)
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
        if answer.reasoning is not None:
            message["reasoning_content"] = answer.reasoning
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
                    {"index": self._calls, "id": new_call_id(), "type": "function", "function": function}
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
