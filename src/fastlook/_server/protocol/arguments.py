"""A call's arguments in Qwen's XML or Gemma's notation, turned into JSON as they are written.

Each reader is a generator that yields whenever it needs more text. A call that was cut short
is left as unfinished JSON, as OpenAI leaves it.
"""

import ast
import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], None]

_GEMMA_QUOTE = '<|"|>'
_XML_NEXT = ("<parameter=", "</function>", "</tool_call>")
_XML_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")
_NULLS = ("null", "None")
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_SCHEMAS = 100  # looked at for one argument's types


class Cursor:
    """The unread part of a text that is still arriving."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self.is_complete = False  # the model ended the text itself

    def take(self, *markers: str) -> Reading[str]:
        """Passes the marker that comes next, if one does."""
        marker = yield from self.peek(*markers)
        self.text = self.text.removeprefix(marker)
        return marker

    def peek(self, *markers: str) -> Reading[str]:
        while not (found := next((marker for marker in markers if self.text.startswith(marker)), "")):
            if self.ended or not any(marker.startswith(self.text) for marker in markers):
                break
            yield
        return found

    def space(self) -> Reading[str]:
        while not (rest := self.text.lstrip()) and not self.ended:
            yield
        space, self.text = self.text[: len(self.text) - len(rest)], rest
        return space

    def copy_until(self, write: Write, *markers: str) -> Reading[str]:
        """Writes the text up to the first marker, and passes that. Returns it, or nothing at the end."""
        pattern, longest = re.compile("|".join(map(re.escape, markers))), max(map(len, markers))
        while not (found := pattern.search(self.text)) and not self.ended:
            safe = max(len(self.text) - longest + 1, 0)
            while not any(marker.startswith(self.text[safe:]) for marker in markers):
                safe += 1
            write(self.text[:safe])
            self.text = self.text[safe:]
            yield
        start, end = found.span() if found else (len(self.text),) * 2
        write(self.text[:start])
        self.text = self.text[end:]
        return found[0] if found else ""

    def until(self, *markers: str) -> Reading[tuple[str, str]]:
        pieces: list[str] = []
        marker = yield from self.copy_until(pieces.append, *markers)
        return "".join(pieces), marker

    def wait_for_end(self) -> Reading[None]:
        while not self.ended:
            yield


def xml_arguments(cursor: Cursor, write: Write, schema: dict[str, Any]) -> Reading[None]:
    """Reads `<parameter=KEY>` blocks up to `</function>`. Only the tool's schema tells 5 from "5"."""
    write("{")
    separator = ""
    while (tag := (yield from cursor.until(*_XML_NEXT))[1]) == "<parameter=":
        key, closed = yield from cursor.until(">")
        if not closed:
            return
        write(f"{separator}{_json(key.strip())}: ")
        separator = ", "
        if not (yield from _xml_value(cursor, write, _types_of(key.strip(), schema))):
            return
    if not tag and not cursor.is_complete:
        return
    write("}")
    yield from cursor.space()
    yield from cursor.take("</tool_call>")


def _xml_value(cursor: Cursor, write: Write, types: set[str]) -> Reading[bool]:
    yield from cursor.take("\n")
    if types - {"null"} == {"string"} and not ("null" in types and (yield from cursor.peek(*_NULLS))):
        write('"')
        closed = yield from _xml_text(cursor, _escaping(write))
        write('"' * closed)
        return closed
    pieces: list[str] = []
    if closed := (yield from _xml_text(cursor, pieces.append)):
        write(_typed("".join(pieces), types))
    return closed


def _xml_text(cursor: Cursor, write: Write) -> Reading[bool]:
    """Nothing in a value is escaped, so a closing tag counts only if another tag follows it."""
    while (end := (yield from cursor.copy_until(write, *_XML_VALUE_ENDS))).endswith("</parameter>"):
        space = yield from cursor.space()
        if (yield from cursor.peek(*_XML_NEXT)) or (cursor.ended and _may_begin_tag(cursor.text)):
            return True
        write(end + space)
    cursor.text = end + cursor.text  # the model left the closing tag out
    return bool(end)


def _may_begin_tag(text: str) -> bool:
    return any(tag.startswith(text) for tag in _XML_NEXT)


def gemma_arguments(cursor: Cursor, write: Write) -> Reading[None]:
    """Reads on from a call's first brace. The notation is JSON with bare keys and other quotes."""
    write("{")
    brackets, wants_key, separator = ["}"], True, ""
    while brackets:
        yield from cursor.space()
        mark = yield from cursor.take("{", "[", "}", "]", ",", ":", _GEMMA_QUOTE, '"')
        if mark in (",", ":"):
            wants_key = mark == "," and brackets[-1] == "}"
            separator = f"{mark} "
            continue
        if mark in ("}", "]"):
            write(brackets.pop())
        elif mark in ("{", "["):
            write(separator + mark)
            brackets.append("}" if mark == "{" else "]")
            wants_key = mark == "{"
        elif mark:
            write(f'{separator}"')
            if not (yield from _gemma_string(cursor, write, mark)):
                return
            write('"')
        else:
            word, end = yield from cursor.until(*(":}" if wants_key else ",}]"), "<tool_call|>")
            if len(end) != 1:
                return
            cursor.text = end + cursor.text
            write(separator + (_json(word.strip()) if wants_key else _typed(word.strip(), set())))
        separator = ""
    yield from cursor.space()
    yield from cursor.take("<tool_call|>")


def _gemma_string(cursor: Cursor, write: Write, quote: str) -> Reading[bool]:
    if quote == _GEMMA_QUOTE:
        return bool((yield from cursor.copy_until(_escaping(write), quote)))
    while (end := (yield from cursor.copy_until(write, "\\\\", '\\"', '"'))).startswith("\\"):  # JSON's own
        write(end)
    return bool(end)


def _types_of(key: str, root: dict[str, Any]) -> set[str]:
    """The JSON types that an argument may have. Empty if the schema does not say."""
    types: set[str] = set()
    for owner in _branches(root, root):
        properties = owner.get("properties")
        listed = properties if isinstance(properties, dict) else {}
        for schema in _branches(listed.get(key, owner.get("additionalProperties")), root):
            named, values = schema.get("type"), schema.get("enum")
            types |= {
                name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)
            }
            values = [schema["const"]] if "const" in schema else values if isinstance(values, list) else []
            types |= {_TYPE_NAMES[type(value)] for value in values}
            types |= {"null"} if schema.get("nullable") else set()
    return types


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """A schema, with those that it refers to or combines."""
    found = [schema]
    for each in found:
        if not isinstance(each, dict) or len(found) > _MOST_SCHEMAS:
            continue
        for keyword in ("anyOf", "oneOf", "allOf"):
            found += each[keyword] if isinstance(each.get(keyword), list) else []
        if isinstance(reference := each.get("$ref"), str):
            with suppress(LookupError, TypeError):
                target = root
                for name in reference.split("/")[1:]:
                    target = target[name]
                found.append(target)
    return [each for each in found if isinstance(each, dict)]


def _typed(text: str, types: set[str]) -> str:
    """Qwen's template shows earlier calls with Python's True and None, so its models write those too."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            if "integer" in types and isinstance(value, float) and value.is_integer():
                value = int(value)
            kind = _TYPE_NAMES.get(type(value))
            fits = kind in types or (kind == "integer" and "number" in types)
            if kind and ("string" not in types or (fits and kind != "string")):
                return _json(value)
    return _json(text)


def _escaping(write: Write) -> Write:
    return lambda text: write(_json(text)[1:-1])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
