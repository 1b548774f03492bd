"""/v1/responses, with no stored state: a translation to a chat request, and of its answer."""

import secrets
import time
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from fastlook._errors import InputError
from fastlook._server.engine_facts import reasoning_tokens
from fastlook._server.errors import named_event
from fastlook._server.protocol.blocks import Block, BlockWriter
from fastlook._server.protocol.calls import CallReader
from fastlook._server.protocol.completion import Completion, Usage
from fastlook._server.protocol.conversation import SHARED_FIELDS, Transcript, read_conversation
from fastlook._server.protocol.requests import (
    ChatRequest,
    Detail,
    Effort,
    Fields,
    Function,
    Request,
    Unsupported,
    as_parts,
    as_typed,
)
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Model

_STATELESS = "The server keeps no responses. Send the whole conversation in input."
_ECHOED = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}} | dict.fromkeys(
    ("instructions", "max_output_tokens", "reasoning", "temperature", "text", "top_p")
)
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
# For each kind of block: the prefix of its id, and the name of its events.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text"),
    "text": ("msg", "response.output_text"),
    "call": ("fc", "response.function_call_arguments"),
}


class Content(Fields):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
        "input_file",
    ]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    detail: Detail = "auto"


Contents = Annotated[list[Content], Field(fail_fast=True), BeforeValidator(as_parts)]


class Item(Fields):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Contents = Field(default=[])
    summary: Contents = Field(default=[])
    output: Contents = Field(default=[])
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""


class Tool(Function):
    type: Literal["function"] = "function"


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(default=[], max_length=128)


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class Text(Fields):
    format: Format = Format(type="text")
    verbosity: Literal["medium"] = "medium"


class Reasoning(Fields):
    effort: Effort | None = None
    summary: str | None = None  # the thoughts come whole, as content


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(Request):
    passed_on: ClassVar = SHARED_FIELDS | {"parallel_tool_calls"}
    unsupported: ClassVar[Unsupported] = {
        "previous_response_id": ((), _STATELESS),
        "conversation": ((), _STATELESS),
        "store": ((False,), _STATELESS),
        "background": ((False,), "The server keeps no responses. Stream the answer instead."),
        "prompt": ((), "The server keeps no prompts. Send instructions and input."),
        "top_logprobs": ((0,), "Use /v1/chat/completions for log-probabilities."),
    }

    input: Annotated[list[Item], BeforeValidator(_as_items)] = Field(min_length=1, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[Tool] = Field(default=[], max_length=128)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed)] = ToolChoice(type="auto")
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default=[])


def plan_responses(fields: dict[str, Any], model: "Model", settings: Settings) -> Completion:
    request = ResponsesRequest.read(fields)
    if "message.output_text.logprobs" in request.include:
        raise InputError("include cannot ask for log-probabilities. Use /v1/chat/completions.", "include")
    wanted, choice = request.text.format, request.tool_choice
    if wanted.type == "json_schema" and wanted.definition is None:
        raise InputError("text.format of type json_schema needs a schema.", "text.format")
    translated: dict[str, Any] = request.shared(fields) | {
        "max_tokens": request.max_output_tokens,
        "response_format": {"type": wanted.type, "json_schema": {"schema": wanted.definition or {}}},
        "reasoning_effort": request.reasoning.effort,
        "tools": list(map(_tool, request.tools)),
        "tool_choice": {"type": choice.type, "function": {"name": choice.name} if choice.name else None},
    }
    if choice.type == "allowed_tools":
        translated["tool_choice"]["allowed_tools"] = {
            "mode": choice.mode,
            "tools": list(map(_tool, choice.tools)),
        }
    chat = read_conversation(ChatRequest.read(translated), _transcript(request), _NAMES, model, settings)
    echoed = {
        name: default if fields.get(name) is None else fields[name] for name, default in _ECHOED.items()
    }
    return chat.completion(
        ResponseWriter(chat.new_reader(), model, settings.served_name or model.name, echoed)
    )


def _tool(tool: Tool) -> dict[str, Any]:
    return {"function": tool.model_dump(exclude={"type"})}


def _transcript(request: ResponsesRequest) -> Transcript:
    transcript = Transcript()
    if request.instructions:
        transcript.begin("system")
        transcript.add_text(request.instructions)
    for number, item in enumerate(request.input):
        where = f"input[{number}]"
        if item.type == "reasoning":
            transcript.add_thoughts("\n\n".join(each.text for each in item.content or item.summary))
        elif item.type == "function_call":
            transcript.add_call(item.call_id, item.name, item.arguments, where)
        elif item.type == "function_call_output":
            transcript.begin("tool", tool_call_id=item.call_id)
            _add_contents(transcript, item.output, f"{where}.output")
        elif item.role is None:
            raise InputError(f"{where}.role is missing.", f"{where}.role")
        else:
            transcript.begin(item.role)
            _add_contents(transcript, item.content, f"{where}.content")
    return transcript


def _add_contents(transcript: Transcript, contents: list[Content], where: str) -> None:
    for number, part in enumerate(contents):
        if part.type in ("input_image", "input_file"):
            url, place = part.image_url or part.file_url, f"{where}[{number}]"
            transcript.add_attachment(place, url=url, data=part.file_data, detail=part.detail)
        else:
            transcript.add_text(part.text or part.refusal)


class ResponseWriter(BlockWriter):
    def __init__(self, reader: CallReader | None, model: "Model", name: str, echoed: dict[str, Any]) -> None:
        super().__init__(reader)
        self._model = model
        self._numbers = count()
        self._response = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **echoed,
        }

    def opening(self, index: int) -> bytes:
        return b"".join(
            self._event(f"response.{s}", response=self._response) for s in ("created", "in_progress")
        )

    def opened(self, block: Block) -> bytes:
        item: dict[str, Any] = (
            _item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        )
        events = self._event("response.output_item.added", output_index=block.index, item=item)
        return events + self._part_event("response.content_part.added", block)

    def grown(self, block: Block, text: str) -> bytes:
        return self._event(f"{_KINDS[block.kind][1]}.delta", **_place(block), delta=text)

    def closed(self, block: Block) -> bytes:
        whole = (
            {"name": block.name, "arguments": block.text} if block.kind == "call" else {"text": block.text}
        )
        events = self._event(f"{_KINDS[block.kind][1]}.done", **_place(block), **whole)
        events += self._part_event("response.content_part.done", block)
        return events + self._event("response.output_item.done", output_index=block.index, item=_item(block))

    def ending(self, usage: Usage) -> bytes:
        response = self.finished(usage)
        return self._event(f"response.{response['status']}", response=response)

    def finished(self, usage: Usage) -> dict[str, Any]:
        is_cut = self.answer.finish_reason != "stop"
        return self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(_item, self.blocks)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens(self._model, self.answer)},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _part_event(self, kind: str, block: Block) -> bytes:
        return b"" if block.kind == "call" else self._event(kind, **_place(block), part=_content(block))

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event({"type": kind, "sequence_number": next(self._numbers), **fields})


def _item_id(block: Block) -> str:
    return f"{_KINDS[block.kind][0]}_{block.id}"


def _place(block: Block) -> dict[str, Any]:
    place: dict[str, Any] = {"item_id": _item_id(block), "output_index": block.index}
    if block.kind != "call":
        place["content_index"] = 0
    return place | {"logprobs": []} if block.kind == "text" else place


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _item(block: Block) -> dict[str, Any]:
    item = {"id": _item_id(block), "status": "incomplete" if block.is_cut_short else "completed"}
    if block.kind == "call":
        return {
            **item,
            "type": "function_call",
            "call_id": block.id,
            "name": block.name,
            "arguments": block.text,
        }
    if block.kind == "reasoning":
        return {**item, "type": "reasoning", "summary": [], "content": [_content(block)]}
    return {**item, "type": "message", "role": "assistant", "content": [_content(block)]}
