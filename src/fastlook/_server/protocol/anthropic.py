"""/v1/messages, for Anthropic's clients: a translation to a chat request, and of its answer."""

import json
import secrets
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from fastlook._errors import InputError
from fastlook._server.engine_facts import stop_string
from fastlook._server.errors import named_event
from fastlook._server.protocol.blocks import Block, BlockWriter
from fastlook._server.protocol.completion import Completion, Usage
from fastlook._server.protocol.conversation import SHARED_FIELDS, Conversation, Transcript, read_conversation
from fastlook._server.protocol.requests import (
    EFFORT_TOKENS,
    ChatRequest,
    Effort,
    Fields,
    FunctionName,
    Request,
    Unsupported,
    as_parts,
)
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Model

_NAMES = {
    "response_format": "output_config.format",
    "stop": "stop_sequences",
    "continue_final_message": "messages",
}
_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "function"}
# For each kind of block: its deltas' type, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}

Contents = Annotated[list["Content"], Field(fail_fast=True), BeforeValidator(as_parts)]


class Source(Fields):
    type: Literal["base64", "url", "text", "content"]
    data: str | None = None
    url: str | None = None
    content: Contents = Field(default=[])


class Content(Fields):
    type: Literal["text", "image", "document", "tool_use", "tool_result", "thinking", "redacted_thinking"]
    text: str = ""
    thinking: str = ""
    source: Source = Field(default_factory=lambda: Source(type="base64"))
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = Field(default={})
    tool_use_id: str | None = None
    content: Contents = Field(default=[])
    is_error: bool = False


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Contents


class Tool(Fields):
    type: Literal["custom"] = "custom"  # the other types are tools that Anthropic's servers define
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"]
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False


class Format(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    format: Format | None = None
    effort: Effort | None = None


class MessagesRequest(Request):
    passed_on: ClassVar = SHARED_FIELDS | {"max_tokens", "thinking"}
    unsupported: ClassVar[Unsupported] = {
        "container": ((), "The server runs no code."),
        "mcp_servers": (([],), "The server calls no tools itself. Offer them in tools."),
    }

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Contents = Field(default=[])
    stop_sequences: list[str] = Field(default=[], max_length=64)
    tools: list[Tool] = Field(default=[], max_length=128)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the earlier place of `output_config.format`


def plan_messages(fields: dict[str, Any], model: "Model", settings: Settings) -> Completion:
    request = MessagesRequest.read(fields)
    transcript, choice = _transcript(request), request.tool_choice
    last = transcript.messages[-1]
    is_prefill = last["role"] == "assistant" and bool(last["content"]) and not last["tool_calls"]
    functions = [
        {"name": t.name, "description": t.description, "parameters": t.input_schema} for t in request.tools
    ]
    translated = request.shared(fields) | {
        "stop": request.stop_sequences,
        "continue_final_message": is_prefill,
        "tools": [{"function": function} for function in functions],
        "tool_choice": {"type": _CHOICES[choice.type], "function": choice.name and {"name": choice.name}},
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }
    if wanted := request.output_config.format or request.output_format:
        translated["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.definition}}
    if effort := request.output_config.effort:  # bounds thoughts, but does not ask for them
        translated.setdefault("max_thinking_tokens", EFFORT_TOKENS.get(effort))
    chat = read_conversation(ChatRequest.read(translated), transcript, _NAMES, model, settings)
    return chat.completion(MessageWriter(chat, model, settings.served_name or model.name))


def _transcript(request: MessagesRequest) -> Transcript:
    transcript = Transcript()
    if request.system:
        transcript.begin("system")
        for number, block in enumerate(request.system):
            _add_content(transcript, block, f"system[{number}]")
    for turn_number, turn in enumerate(request.messages):
        is_open = False
        for number, block in enumerate(turn.content or [Content(type="text")]):
            where = f"messages[{turn_number}].content[{number}]"
            if block.type == "tool_result":
                transcript.begin("tool", tool_call_id=block.tool_use_id)
                transcript.add_text("The tool failed." if block.is_error else "")
                for inner, part in enumerate(block.content):
                    _add_content(transcript, part, f"{where}.content[{inner}]")
            elif block.type == "tool_use":
                transcript.add_call(block.id, block.name, block.input, where)
            elif block.type in ("thinking", "redacted_thinking"):
                transcript.add_thoughts(block.thinking)
            else:
                if not is_open:
                    transcript.begin(turn.role)
                _add_content(transcript, block, where)
            is_open = transcript.messages[-1]["role"] == turn.role
    return transcript


def _add_content(transcript: Transcript, block: Content, where: str) -> None:
    source = block.source
    if block.type not in ("text", "image", "document"):
        raise InputError(f"{where} must be text, an image or a document.", where)
    for text in (block.title, block.context, block.text):
        transcript.add_text(text or "")
    if source.type == "text":
        transcript.add_text(source.data or "")
    elif source.type == "content":
        for number, part in enumerate(source.content):
            _add_content(transcript, part, f"{where}.source.content[{number}]")
    elif block.type != "text":
        transcript.add_attachment(where, url=source.url, data=source.data)


class MessageWriter(BlockWriter):
    def __init__(self, chat: Conversation, model: "Model", name: str) -> None:
        super().__init__(chat.new_reader())
        self._model, self._stops = model, chat.options.get("stop") or ()
        self._message = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": name,
        }

    def opening(self, index: int) -> bytes:
        usage = {"input_tokens": 0, "output_tokens": 0}  # both come at the end
        message: dict[str, Any] = {
            **self._message,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        return named_event({"type": "message_start", "message": message})

    def opened(self, block: Block) -> bytes:
        return named_event(
            {"type": "content_block_start", "index": block.index, "content_block": _block(block)}
        )

    def grown(self, block: Block, text: str) -> bytes:
        kind, field = _DELTAS[block.kind]
        return named_event(
            {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}
        )

    def closed(self, block: Block) -> bytes:
        return named_event({"type": "content_block_stop", "index": block.index})

    def ending(self, usage: Usage) -> bytes:
        last = named_event({"type": "message_delta", "delta": self._stop(), "usage": _usage(usage)})
        return last + named_event({"type": "message_stop"})

    def finished(self, usage: Usage) -> dict[str, Any]:
        return {
            **self._message,
            "content": list(map(_block, self.blocks)),
            **self._stop(),
            "usage": _usage(usage),
        }

    def _stop(self) -> dict[str, Any]:
        if self.answer.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if any(block.kind == "call" for block in self.blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        sequence = stop_string(self._model, self.answer, self._stops)
        return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}


def _block(block: Block) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = json.loads(block.text)
    except ValueError:  # not yet written, or cut short
        arguments = {}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}


def _usage(usage: Usage) -> dict[str, int]:
    """Anthropic's input tokens are those that no cache held."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
