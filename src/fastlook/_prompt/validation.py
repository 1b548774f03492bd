"""Checks a finished answer against the rules of its schema that could not be enforced token by token."""

import json
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

import jsonschema
from jsonschema import ValidationError
from referencing import Registry
from referencing.exceptions import Unresolvable

from fastlook._errors import InputError
from fastlook._prompt.patterns import matches

Rule = Callable[[Any, Any, Any, dict[str, Any]], Iterator[ValidationError]]

_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft201909Validator)
_SECONDS = 1.0  # of the engine's thread, for one answer
_deadline: ContextVar[float] = ContextVar("deadline")


class Validator:
    """Thread-safe."""

    def __init__(self, schema: dict[str, Any]) -> None:
        source = json.dumps(schema)
        if '"unevaluatedProperties"' in source and '"patternProperties"' in source:
            raise InputError(
                "json_schema cannot have both unevaluatedProperties and patternProperties. "
                "Use additionalProperties.",
                "json_schema",
            )
        draft = _draft_of(schema)
        rules = {
            **draft.VALIDATORS,
            **_RULES,
            "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
        }
        if '"format"' in source:  # formats are not checked, so branches that differ in one would both fit
            rules["oneOf"] = rules["anyOf"]
        timed = jsonschema.validators.extend(draft, {name: _timed(rule) for name, rule in rules.items()})
        self._validator = timed(schema, registry=Registry())  # the default one downloads references

    def fault(self, text: str) -> str | None:
        """What is wrong with this JSON, if anything."""
        _deadline.set(time.thread_time() + _SECONDS)
        try:
            error = next(self._validator.iter_errors(json.loads(text)), None)
        except (TimeoutError, RecursionError, Unresolvable, ValueError, OverflowError) as failure:
            return f"it could not be checked ({failure!s:.200})"
        return error and f"at {error.json_path:.100}, {error.message:.300} ({error.validator})"


def _draft_of(schema: dict[str, Any]) -> Any:
    """The newest in which the schema is valid. Few schemas say which they follow, and some say wrongly."""
    problems = []
    for draft in _DRAFTS:
        try:
            draft.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as error:
            problems.append(f"at {error.json_path:.100}, {error.message:.200}")
        else:
            return draft
    raise InputError(f"json_schema is not valid: {problems[0]}.", "json_schema")


def _timed(rule: Rule) -> Rule:
    def run(*arguments: Any) -> Iterator[ValidationError]:
        if time.thread_time() > _deadline.get():
            raise TimeoutError("that took too long")
        return rule(*arguments)

    return run


def _pattern(_validator: Any, pattern: str, value: Any, _schema: dict[str, Any]) -> Iterator[ValidationError]:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, rules: Any, value: Any, _schema: dict[str, Any]
) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        for pattern, rule in rules.items():
            if matches(pattern, key):
                yield from validator.descend(value[key], rule, path=key)


def _other_properties(
    validator: Any, rule: Any, value: Any, schema: dict[str, Any]
) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        if key in schema.get("properties", ()) or any(
            matches(p, key) for p in schema.get("patternProperties", ())
        ):
            continue
        if rule is False:
            yield ValidationError(f"the key {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], rule, path=key)


def _multiple_of(
    validator: Any, step: float, value: Any, _schema: dict[str, Any]
) -> Iterator[ValidationError]:
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


# jsonschema's own rules match with `re`, which cannot time out, and find 0.07 no multiple of 0.01.
_RULES: dict[str, Rule] = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _other_properties,
    "multipleOf": _multiple_of,
}
