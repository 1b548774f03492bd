"""Read tool calls out of an answer's text, piece by piece."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from fastlook._server.protocol.arguments import Cursor, Reading, gemma_arguments, xml_arguments

_OPEN_TAG, _CLOSE_TAG = "<tool_call>", "</tool_call>"
_GEMMA_TAG = "<|tool_call>"
_HEADS = {"<function=": ">", "call:": "{"}  # around a function's name, in Qwen's XML and for Gemma
_BARE_MARKERS = ("<|python_tag|>", "[TOOL_CALLS]")  # Llama's and Mistral's, before bare JSON
_FENCE = "```json"  # which models that were only told of tools put around a call
_BARE_STARTS = ("{", "[{", _FENCE, *_BARE_MARKERS)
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
    """Streams content and calls, in whichever notation the model writes. What is no call stays content."""

    def __init__(self, schemas: Mapping[str, dict[str, Any]], *, parallel: bool) -> None:
        """`schemas` has each function's parameters."""
        self._schemas = schemas
        self._most_calls = math.inf if parallel else 1
        self._calls = 0
        self._space = ""  # after the content so far, and dropped if only calls follow
        self._parts: list[Part] = []
        self._cursor = Cursor()
        self._reading = self._read()

    def push(self, text: str) -> list[Part]:
        self._cursor.text += text
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, complete: bool) -> list[Part]:
        self._cursor.ended, self._cursor.is_complete = True, complete
        return self.push("")

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        self._space = yield from cursor.space()
        if (yield from cursor.peek(*_BARE_STARTS)):
            yield from cursor.wait_for_end()
            if calls := self._bare_calls(cursor.text):
                for call in calls:
                    self._add(call)
                return
        while tag := (yield from cursor.copy_until(self._add_content, _OPEN_TAG, _GEMMA_TAG)):
            tag += yield from cursor.space()
            if head := (yield from cursor.take(*_HEADS)):
                yield from self._streamed_call(tag, head)
            else:
                yield from self._json_call(tag)
        if self._space and not self._calls:
            self._parts.append(self._space)

    def _streamed_call(self, tag: str, head: str) -> Reading[None]:
        cursor = self._cursor
        written, end = yield from cursor.until(_HEADS[head], "\n")
        if end != _HEADS[head] or (name := written.strip()) not in self._schemas:
            self._add_content(tag + head + written + end)
            return
        self._add(CallPart(name, ""))
        if head == "call:":
            yield from gemma_arguments(cursor, self._add_arguments)
        else:
            yield from xml_arguments(cursor, self._add_arguments, self._schemas[name])

    def _json_call(self, tag: str) -> Reading[None]:
        """The name may come last, and the JSON may be broken, so it is read whole."""
        cursor = self._cursor
        if (yield from cursor.peek("{")):
            yield from cursor.wait_for_end()
            value, rest = _take_json(cursor.text)
            if call := self._as_call(value, needs_arguments=False):
                self._add(call)
                cursor.text = rest.lstrip().removeprefix(_CLOSE_TAG)
                return
        self._add_content(tag)

    def _add(self, call: CallPart) -> None:
        self._calls += 1
        if self._calls <= self._most_calls:
            self._parts.append(call)

    def _add_arguments(self, text: str) -> None:
        if text and self._calls <= self._most_calls:
            self._parts.append(CallPart(None, text))

    def _add_content(self, text: str) -> None:
        if ready := text.rstrip():
            self._parts.append(self._space + ready)
            self._space = ""
        self._space += text[len(ready) :]

    def _bare_calls(self, text: str) -> list[CallPart]:
        text = text.strip().removesuffix("```")
        for marker in (*_BARE_MARKERS, _FENCE):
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

    def _as_call(self, value: Any, *, needs_arguments: bool) -> CallPart | None:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return None
        arguments = value.get("arguments", value.get("parameters", None if needs_arguments else {}))
        if isinstance(arguments, str):
            arguments, _ = _take_json(arguments)
        if name not in self._schemas or not isinstance(arguments, dict):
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
