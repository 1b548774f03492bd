"""Offer a request's tools to the model, and hold it to a call when the client demands one."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from fastlook._engine.options import Options
from fastlook._errors import InputError
from fastlook._server.protocol.calls import CallReader, ForcedCall, OptionalCalls
from fastlook._server.protocol.requests import ChatRequest, Function

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_MUST_CALL = 'Answer by calling one of these functions, as {"name": ..., "arguments": ...}.'
_MAY_CALL = (
    'You may call the functions below. To call one, reply with only {"name": ..., "arguments": {...}}. '
    "If none is needed, answer as usual."
)


def offer_tools(
    request: ChatRequest, messages: list[dict[str, Any]], options: Options, *, template_has_tools: bool
) -> Callable[[], CallReader] | None:
    """Add the tools to `messages` and `options`. Returns a maker of call readers, if calls can come."""
    functions = _callable_functions(request)
    if not functions:
        return None
    forced = request.tool_choice.is_forced
    definitions = [function.model_dump(exclude_none=True) for function in functions]
    if template_has_tools:
        options["tools"] = [{"type": "function", "function": definition} for definition in definitions]
    elif forced:
        messages.append({"role": "user", "content": _instruction(_MUST_CALL, definitions)})
    else:  # first, so that a conversation's turns share it in the prefix cache
        _add_to_system(messages, _instruction(_MAY_CALL, definitions))

    calls = [_call_schema(function) for function in functions]
    if forced:
        options["json_schema"] = {"anyOf": calls}
        options["stop"] = None  # stop strings are for content, and would cut the arguments
        return ForcedCall
    if isinstance(wanted := options.get("json_schema"), dict):
        options["json_schema"] = {"anyOf": [*calls, _embedded(wanted, "answer")]}
    schemas = {function.name: function.parameters or {} for function in functions}
    return partial(OptionalCalls, schemas, parallel=request.parallel_tool_calls)


def _callable_functions(request: ChatRequest) -> list[Function]:
    choice, functions = request.tool_choice, [tool.function for tool in request.tools]
    known = {function.name for function in functions}
    if len(known) < len(functions):
        raise InputError("Two tools have the same name.", "tools")
    if choice.type == "none":
        return []
    names = known
    if choice.type == "function":
        names = {choice.function.name} if choice.function else set()
    elif choice.type == "allowed_tools":
        if choice.allowed_tools is None:
            raise InputError("tool_choice of type allowed_tools needs allowed_tools.tools.", "tool_choice")
        names = {tool.function.name for tool in choice.allowed_tools.tools}
    if names - known or (choice.is_forced and not names):
        raise InputError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return [function for function in functions if function.name in names]


def _instruction(opening: str, definitions: list[dict[str, Any]]) -> str:
    return "\n".join([opening, *(json.dumps(definition, ensure_ascii=False) for definition in definitions)])


def _add_to_system(messages: list[dict[str, Any]], text: str) -> None:
    if messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": text})
    else:
        messages[0]["content"] = [*messages[0]["content"], {"type": "text", "text": f"\n\n{text}"}]


def _call_schema(function: Function) -> dict[str, Any]:
    """The form that tool-trained models write themselves. The name comes first, so the rest can stream."""
    parameters = {"type": "object", **function.parameters} if function.parameters else _NO_PARAMETERS
    if parameters.get("properties") == {}:
        parameters = {"additionalProperties": False, **parameters}
    arguments = _embedded(parameters, f"tools/{function.name}")
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _embedded(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """With an $id of its own, a schema's references to "#" and "#/$defs" survive inside another."""
    return {"$id": f"fastlook:///{name}", **schema}
