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


def offer_tools(
    request: ChatRequest, messages: list[dict[str, Any]], options: Options, *, template_has_tools: bool
) -> Callable[[], CallReader] | None:
    """Add the tools to `messages` and `options`. Returns a maker of call readers, if calls can come."""
    functions = _callable_functions(request)
    if not functions:
        return None
    forced = request.tool_choice.type != "auto"
    definitions = [function.model_dump(exclude_none=True) for function in functions]
    if template_has_tools:
        options["tools"] = [{"type": "function", "function": definition} for definition in definitions]
    elif forced:
        messages.append({"role": "user", "content": _instruction(definitions)})
    else:
        raise InputError(
            "tool_choice 'auto' needs a chat template with tools, and this model has none. "
            "Use 'required', 'none' or a named function.",
            "tool_choice",
        )

    calls = [_call_schema(function) for function in functions]
    if forced:
        options["json_schema"] = {"anyOf": calls}
        options["stop"] = None  # stop strings are for content, and would cut the arguments
        return ForcedCall
    if isinstance(wanted := options.get("json_schema"), dict):
        options["json_schema"] = {"anyOf": [*calls, _embedded(wanted, "answer")]}
    names = frozenset(function.name for function in functions)
    return partial(OptionalCalls, names, parallel=request.parallel_tool_calls)


def _callable_functions(request: ChatRequest) -> list[Function]:
    choice, functions = request.tool_choice, [tool.function for tool in request.tools]
    if len({function.name for function in functions}) < len(functions):
        raise InputError("Two tools have the same name.", "tools")
    if choice.type == "none":
        return []
    if choice.type == "function":
        name = choice.function.name if choice.function else None
        functions = [function for function in functions if function.name == name]
    if not functions and choice.type != "auto":
        raise InputError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return functions


def _instruction(definitions: list[dict[str, Any]]) -> str:
    listed = "\n".join(json.dumps(definition, ensure_ascii=False) for definition in definitions)
    return f'Answer by calling one of these functions, as {{"name": ..., "arguments": ...}}.\n{listed}'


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
