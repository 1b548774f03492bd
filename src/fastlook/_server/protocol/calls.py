"""Read tool calls out of an answer's text, piece by piece."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

_OPEN_TAG, _CLOSE_TAG = "<tool_call>", "</tool_call>"
_BARE_MARKERS = ("<|python_tag|>", "[TOOL_CALLS]")  # Llama's and Mistral's, before bare JSON
_BARE_STARTS = ("{", "[{", *_BARE_MARKERS)
_BETWEEN_BARE_CALLS = re.compile(r"[\s;,]*")
_FORCED_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*("[^"]*")\s*,\s*"arguments"\s*:\s*(?=\S)')


@dataclass(frozen=True)
class CallPart:
    """The start of a call when it has a name, and otherwise more of the last call's arguments."""

    name: str | None
    arguments: str


Part = str | CallPart  # a string is content


class CallReader(Protocol):
    """The parts do not depend on how the text was cut into pieces, once they are joined."""

    def push(self, text: str) -> list[Part]: ...

    def finish(self, *, complete: bool) -> list[Part]: ...


class ForcedCall:
    """Reads `{"name": ..., "arguments": ...}`, which a schema guarantees, and streams the arguments."""

    def __init__(self) -> None:
        self._held = ""
        self._started = False

    def push(self, text: str) -> list[Part]:
        self._held += text
        name = None
        if not self._started:
            if not (head := _FORCED_HEAD.match(self._held)):
                return []
            name, self._held, self._started = json.loads(head[1]), self._held[head.end() :], True
        # A last brace may close the wrapper rather than the arguments.
        ready = self._held.removesuffix("}")
        self._held = self._held[len(ready) :]
        return [CallPart(name, ready)] if name or ready else []

    def finish(self, *, complete: bool) -> list[Part]:
        return [CallPart(None, self._held)] if self._started and self._held and not complete else []


class OptionalCalls:
    """Streams content until a call may have begun, and holds the rest. What is no call stays content."""

    def __init__(self, names: Collection[str], *, parallel: bool) -> None:
        self._names = names
        self._most_calls = None if parallel else 1
        self._held = ""
        self._has_content = False
        self._holding_all = False

    def push(self, text: str) -> list[Part]:
        self._held += text
        if self._holding_all:
            return []
        if not self._has_content:
            opening = self._held.lstrip()
            self._holding_all = opening.startswith(_BARE_STARTS)
            if self._holding_all or any(start.startswith(opening) for start in _BARE_STARTS):
                return []
        before, tag, _ = self._held.partition(_OPEN_TAG)
        self._holding_all = bool(tag)
        ready = (before if tag else _without_partial_tag(before)).rstrip()
        self._held = self._held[len(ready) :]
        self._has_content |= bool(ready)
        return [ready] if ready else []

    def finish(self, *, complete: bool) -> list[Part]:
        calls = [] if self._has_content else self._bare_calls(self._held)
        content = ""
        if not calls:
            content, calls = self._tagged_calls(self._held)
        content = content.rstrip() if calls else self._held
        return [*([content] if content else []), *calls[: self._most_calls]]

    def _bare_calls(self, text: str) -> list[CallPart]:
        text = text.strip()
        for marker in _BARE_MARKERS:
            text = text.removeprefix(marker).lstrip()
        values: list[Any] = []
        while text:
            value, text = _take_json(text)
            values += value if isinstance(value, list) else [value]
            if value is None:
                break
            text = _BETWEEN_BARE_CALLS.sub("", text, count=1)
        calls = [call for value in values if (call := self._as_call(value, needs_arguments=True))]
        return calls if len(calls) == len(values) else []

    def _tagged_calls(self, text: str) -> tuple[str, list[CallPart]]:
        content = ""
        calls: list[CallPart] = []
        while True:
            before, tag, text = text.partition(_OPEN_TAG)
            content += before
            if not tag:
                return content, calls
            value, rest = _take_json(text)
            if call := self._as_call(value, needs_arguments=False):
                calls.append(call)
                text = rest.lstrip().removeprefix(_CLOSE_TAG)
            else:
                content += tag

    def _as_call(self, value: Any, *, needs_arguments: bool) -> CallPart | None:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return None
        arguments = value.get("arguments", value.get("parameters", None if needs_arguments else {}))
        if isinstance(arguments, str):
            arguments, _ = _take_json(arguments)
        if name not in self._names or not isinstance(arguments, dict):
            return None
        return CallPart(name, json.dumps(arguments, ensure_ascii=False))


def _take_json(text: str) -> tuple[Any, str]:
    """The JSON value at the start of `text`, or None, and what follows it."""
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:]


def _without_partial_tag(text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and _OPEN_TAG.startswith(text[start:]) else text
