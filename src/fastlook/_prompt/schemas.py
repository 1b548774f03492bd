"""A JSON schema in the part of the language that llguidance enforces.

What that part cannot say is loosened, and is then checked on the finished answer.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from itertools import islice, permutations
from typing import Any
from urllib.parse import unquote

from fastlook._errors import InputError, LimitError
from fastlook._prompt import patterns

Schema = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_DATA = ("const", "enum", "default", "examples", "example", "dependentRequired", "discriminator")
_ONLY_CHECKED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
_COMBINERS = ("allOf", "anyOf", "oneOf", "$ref")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_KEYWORDS = {
    *(*_ONLY_CHECKED, *_COMBINERS, *_BOUNDS, "type", "const", "enum", "multipleOf", "format", "pattern"),
    *("properties", "patternProperties", "additionalProperties", "required", "items", "prefixItems"),
    *_SIZES,
}
_NOTES = {"title", "description", "$schema", "$id", "$comment", "default", "examples"}
# Where OpenAI's and Anthropic's request fields and tool definitions keep a schema.
_WRAPPERS = ("schema", "json_schema", "response_format", "format", "function", "parameters", "input_schema")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_FORMAT_PATTERNS = {
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    **{
        f"uuid{version}": f"^x{{8}}-x{{4}}-{version}x{{3}}-[89ab]x{{3}}-x{{12}}$".replace("x", "[0-9a-f]")
        for version in range(1, 9)
    },
}
_KEY_PATTERNS = _FORMAT_PATTERNS | {  # llguidance binds a key only by a pattern
    "uuid": "^x{8}-x{4}-x{4}-x{4}-x{12}$".replace("x", "[0-9a-fA-F]"),
    "date": "^[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)$",
}
_DECIMAL = re.compile(r"\^\(\?!\^?\[[-+.]+\]\*\$\)")  # how the pattern of Pydantic's Decimal begins
MOST_OPTIONAL_KEYS = 3000  # of one object: the time that a token takes grows faster than their number
_MOST_ORDERINGS = 400  # of one array's distinct items: enough for five values
_MOST_ORDERINGS_IN_ALL = 4000


def unwrapped(schema: Schema) -> Schema:
    """JSON Schema ignores keys that it does not know, so a wrapper or an example would allow anything."""
    if schema.get("type") == "json_object":
        return {"type": "object"}
    inner = next((key for key in _WRAPPERS if isinstance(schema.get(key), dict)), None)
    if inner and (
        schema.get("type") in ("json_schema", "function") or not (schema.keys() - {inner}) & _KEYWORDS
    ):
        return unwrapped(schema[inner])
    if not schema.keys() & _KEYWORDS and (unknown := sorted(schema.keys() - _NOTES)):
        raise InputError(
            f"json_schema would allow any answer: it has {unknown[0][:40]!r}, but no type, properties or "
            'other rule. A schema looks like {"type": "object", "properties": {"name": {"type": "string"}}}.',
            "json_schema",
        )
    return schema


def standard(schema: Schema) -> Schema:
    """With older dialects translated, and no `$schema`, which may name a file that is not at hand."""

    def rewrite(node: Schema, _root: Schema) -> Schema:
        node.pop("$schema", None)
        for bound, strict in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(node.get(strict), bool) and node.pop(strict) and bound in node:
                node[strict] = node.pop(bound)
        node |= {
            key: int(size) for key in _SIZES if isinstance(size := node.get(key), float) and size % 1 == 0
        }
        listed = node["properties"] if isinstance(node.get("properties"), dict) else {}
        for name, each in listed.items():
            if isinstance(_get(each, "required"), bool) and each.pop("required"):  # as in draft 3
                node["required"] = list(dict.fromkeys([*_required(node), name]))
        if node.get("nullable") is not True:
            return node
        if node.keys() & {*_COMBINERS, "const"}:
            outer = {key: node.pop(key) for key in ("$id", "$defs", "definitions") if key in node}
            return outer | {"anyOf": [node, {"type": "null"}]}
        for key, null in (("type", "null"), ("enum", None)):
            if key in node and null not in (
                listed := node[key] if isinstance(node[key], list) else [node[key]]
            ):
                node[key] = [*listed, null]
        return node

    return _rewritten(schema, schema, rewrite)


class Loosened:
    """`schema` is for llguidance. If `needs_check`, it allows answers that the given one does not."""

    def __init__(self, schema: Schema) -> None:
        self.needs_check = False
        self.optional_keys = 0
        self._orderings_left = _MOST_ORDERINGS_IN_ALL
        self.schema = _rewritten(schema, schema, self._rewrite)

    def _rewrite(self, node: Schema, root: Schema) -> Schema | bool:
        _resolved(node, root)  # refuses references that go round in a circle
        if node.get("not") in ({}, True):  # zod's "never"
            return False
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if node.get("unevaluatedProperties") is False and not node.keys() & {*_COMBINERS, "if"}:
            node.setdefault("additionalProperties", False)
        self._distinct_items(node, root)
        self._property_names(node, root)
        self._pattern_properties(node)
        self._strings(node)

        dropped = [key for key in _ONLY_CHECKED if key in node]
        dropped += [key for key in _BOUNDS if _is_beyond_64_bits(node.get(key))]
        if self._count_optional_keys(node):
            dropped += [key for key in ("minProperties", "maxProperties") if key in node]
        is_inexact = "oneOf" in node and "discriminator" not in node  # it is read as anyOf
        self.needs_check |= (
            bool(dropped) or is_inexact or "minProperties" in node
        )  # a key may be written twice
        return {key: value for key, value in node.items() if key not in dropped}

    def _count_optional_keys(self, node: Schema) -> int:
        listed = node.get("properties")
        count = len(listed.keys() - _required(node)) if isinstance(listed, dict) else 0
        if count > MOST_OPTIONAL_KEYS:
            raise LimitError(
                f"An object in json_schema has {count:,} optional keys, and may have {MOST_OPTIONAL_KEYS:,}. "
                "Group them in nested objects, or make some required.",
                "json_schema",
            )
        self.optional_keys += count
        return count

    def _strings(self, node: Schema) -> None:
        branches = node.get("anyOf")
        if isinstance(branches, list) and any(_get(each, "type") == "number" for each in branches):
            # The number says the same, and only it has the field's bounds.
            node["anyOf"] = [False if _get(each, "x-decimal") else each for each in branches]
        found = []
        if isinstance(name := node.get("format"), str) and name not in _FORMATS:
            del node["format"]  # the standard makes it a mere note
            found += [_FORMAT_PATTERNS[name]] if name in _FORMAT_PATTERNS else []
        if isinstance(pattern := node.get("pattern"), str) and not patterns.is_regular(pattern):
            del node["pattern"]
            found += patterns.loosened(pattern)
            node["x-decimal"] = bool(_DECIMAL.match(pattern))
            self.needs_check = True
        if found and "pattern" not in node:  # where `_property_names` looks
            node["pattern"] = found.pop(0)
        _add_rules(node, [{"pattern": each} for each in found])

    def _distinct_items(self, node: Schema, root: Schema) -> None:
        """Where the items have few values, lists every array that repeats none."""
        if not node.get("uniqueItems") or node.keys() & {"prefixItems", "enum", "const"}:
            return
        values = _values_of(_resolved(node.get("items"), root))
        most = node.get("maxItems", math.inf)
        if values is None or not isinstance(most, int | float):
            return
        node["maxItems"] = most = int(min(most, len(values)))
        every: Iterator[Any] = (
            list(each) for count in range(most + 1) for each in permutations(values, count)
        )
        arrays = list(islice(every, _MOST_ORDERINGS + 1))
        if node.get("type") == "array" and len(arrays) <= min(_MOST_ORDERINGS, self._orderings_left):
            self._orderings_left -= len(arrays)
            node["enum"] = arrays
            del node["uniqueItems"]

    def _property_names(self, node: Schema, root: Schema) -> None:
        names = _resolved(node.get("propertyNames"), root)
        listed, other = node.get("properties", {}), node.get("additionalProperties", True)
        if not isinstance(names, dict) or not isinstance(listed, dict) or "patternProperties" in node:
            return
        if names.keys() - _NOTES <= {"type"}:
            del node["propertyNames"]
            return
        if (values := _values_of(names)) is not None:
            node["properties"] = dict.fromkeys(listed, False) | {
                name: listed.get(name, other) for name in values if isinstance(name, str)
            }
        elif listed:  # a pattern's rule would bind these too
            return
        elif isinstance(pattern := names.get("pattern", _KEY_PATTERNS.get(str(names.get("format")))), str):
            node["patternProperties"] = {pattern: other}
        elif names.keys() & {"minLength", "maxLength"}:
            node["patternProperties"] = {
                f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": other
            }
        else:
            return
        node["additionalProperties"] = False

    def _pattern_properties(self, node: Schema) -> None:
        """llguidance needs patterns that do not overlap, and that each leave room for an unlisted key."""
        rules, listed = node.get("patternProperties"), node.get("properties", {})
        if not isinstance(rules, dict) or not isinstance(listed, dict) or not rules:
            return
        names = list(dict.fromkeys([*listed, *_required(node)]))
        bound = {name: [rules[each] for each in rules if patterns.matches(each, name)] for name in names}
        node["properties"] = listed | {
            name: {"allOf": [listed.get(name, True), *found]} for name, found in bound.items() if found
        }
        usable = {each: rule for each, rule in rules.items() if not patterns.matches_only(each, names)}
        if not all(map(patterns.is_regular, usable)) or patterns.overlap(usable):
            wider = "|".join(f"(?:{patterns.loosened(each)[0]})" for each in usable)
            other = bool(names) or node.get("additionalProperties", True)  # the pattern binds listed keys too
            usable = (
                {} if patterns.matches_only(wider, names) else {wider: {"anyOf": [*usable.values(), other]}}
            )
            self.needs_check = True
        node["patternProperties"] = usable


def _rewritten(node: Any, root: Schema, rewrite: Callable[[Schema, Schema], Any]) -> Any:
    """Applies `rewrite` to a copy of each schema, innermost first. References may lead under any key."""
    if isinstance(node, list):
        return [_rewritten(each, root, rewrite) for each in node]
    if not isinstance(node, dict):
        return node
    root = node if isinstance(node.get("$id"), str) else root
    copy = {}
    for key, value in node.items():
        if key in _MAPS and isinstance(value, dict):
            copy[key] = {name: _rewritten(each, root, rewrite) for name, each in value.items()}
        else:
            copy[key] = value if key in _DATA else _rewritten(value, root, rewrite)
    return rewrite(copy, root)


def _resolved(node: Any, root: Schema) -> Any:
    """The schema that a short chain of references within the document leads to."""
    seen: list[str] = []
    while isinstance(reference := _get(node, "$ref"), str) and (reference + "/").startswith("#/"):
        if reference in seen:
            raise InputError(
                f"In json_schema, $ref {reference[:80]!r} leads only back to itself.", "json_schema"
            )
        if len(seen) == 16:
            return None
        seen.append(reference)
        node = root
        for name in unquote(reference).split("/")[1:]:
            node = _get(node, name.replace("~1", "/").replace("~0", "~"))
    return node


def _values_of(node: Any) -> list[Any] | None:
    """All that a schema may allow, if that is a short list."""
    if isinstance(values := _get(node, "enum"), list):
        return list({json.dumps(value, sort_keys=True): value for value in values}.values())
    if isinstance(node, dict) and "const" in node:
        return [node["const"]]
    return [True, False] if _get(node, "type") == "boolean" else None


def _required(node: Schema) -> list[str]:
    names = node.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _add_rules(node: Schema, rules: list[Schema]) -> None:
    if rules and isinstance(others := node.get("allOf", []), list):
        node["allOf"] = [*others, *rules]


def _is_beyond_64_bits(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) > 2**63


def _get(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None
