"""Schemas as tools write them. A random writer must never get stuck, and jsonschema judges what it wrote."""

import contextlib
import datetime
import functools
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from fastlook import GenerationError, InputError, Limits
from fastlook._prompt.detokenizer import Vocabulary
from fastlook._prompt.grammar import Grammars
from tests.engine.harness import load
from tests.prompt.support import byte_level
from tests.prompt.test_grammar import VOCAB_SIZE, allowed, checkpoint

TEXT, FLAG, DIGIT = {"type": "string"}, {"type": "boolean"}, {"enum": [1, 2]}
DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
PAID = {"type": "object", "properties": {"paid": FLAG}, "required": ["paid"], "additionalProperties": False}


class Order(pydantic.BaseModel, extra="forbid"):
    id: pydantic.UUID4
    tags: set[Literal["a", "b", "c"]]
    sizes: dict[Literal["s", "m"], bool]
    codes: dict[Annotated[str, pydantic.Field(max_length=2)], bool]
    data: bytes


@functools.cache
def tools():
    return Grammars(checkpoint(byte_level), VOCAB_SIZE, Limits()), Vocabulary(
        checkpoint(byte_level), VOCAB_SIZE
    )


def written(schema, seed):
    """A random answer that leans to commas at first, and later to whatever ends it."""
    grammars, vocabulary = tools()
    grammar, random, text = grammars.compile(schema), np.random.default_rng(seed), b""
    while not grammar.complete:
        tokens = allowed(grammar)
        liked = (b",", b'"') if len(text) < 40 else (b'"', b"}", b"]", b"@", b".")
        leaning = [token for token in tokens if vocabulary.token_bytes(token) in liked]
        token = int(random.choice(leaning if leaning and random.random() < 0.6 else tokens))
        grammar.accept(token)
        text += vocabulary.rough_text(token).encode() and vocabulary.token_bytes(token)
    grammar.check_finished(text.decode())
    return json.loads(text)


def passes(schema, value):
    """Whether a model could write this value and have it returned."""
    grammar, text = tools()[0].compile(schema), json.dumps(value)
    with contextlib.suppress(GenerationError):
        for character in text:
            assert allowed(grammar) and not grammar.complete
            grammar.accept(byte_level().encode(character, add_special_tokens=False)[0])
        grammar.check_finished(text)
        return True
    return False


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "bill", "strict": True, "schema": PAID},
        {"type": "json_schema", "json_schema": {"name": "bill", "description": "A bill.", "schema": PAID}},
        {"format": {"type": "json_schema", "name": "bill", "schema": PAID}},
        {"type": "function", "function": {"name": "bill", "parameters": PAID}},
        {"name": "bill", "input_schema": PAID},
        PAID | {"schema": {}, "$schema": "https://example.invalid/draft"},
    ],
)
def test_a_wrapped_schema_binds(wrapped):
    assert written(wrapped, 0).keys() == {"paid"}


@pytest.mark.parametrize(
    "schema",
    [
        PAID | {"patternProperties": {"^(paid)$": FLAG}},
        PAID | {"properties": {}, "patternProperties": {"^paid$": FLAG}},
        PAID | {"patternProperties": {"^(paid|due)$": {"const": True}, "^x[0-9]$": DIGIT}},
        PAID | {"patternProperties": {"^(?!x)paid$": FLAG}},
        {"anyOf": [DIGIT, DECIMAL]},
        DECIMAL,
        {"type": "string", "pattern": "^(?=.*[0-9])(?=.*[a-c])[0-9a-c]{2,4}$"},
        {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 2},
        {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": FLAG},
        {"type": "object", "properties": {"a": {"not": {}}, "b": FLAG}, "unevaluatedProperties": False},
        {"$ref": "#/components/schemas/A", "components": {"schemas": {"A": FLAG | {"format": "x"}}}},
    ],
    ids=json.dumps,
)
def test_these_are_enforced_in_full(schema):
    for seed in range(8):
        jsonschema.validate(written(schema, seed), schema)


def test_pydantics_output_is_enforced():
    for seed in range(4):
        order = written(Order, seed)
        assert (
            len(Order.model_validate(order).tags) == len(order["tags"])
            and uuid.UUID(order["id"]).version == 4
        )


@pytest.mark.parametrize("key", [uuid.UUID, pydantic.UUID4, datetime.date])
def test_keys_have_their_format(key):
    table = pydantic.TypeAdapter(Annotated[dict[key, bool], pydantic.Field(min_length=1)])
    for seed in range(4):
        assert table.validate_python(written(table.json_schema(), seed))


def test_a_decimal_is_written_as_the_number_that_has_its_bounds():
    schema = {"anyOf": [{"type": "number", "minimum": 0}, DECIMAL]}
    assert passes(schema, 1.5) and not passes(schema, "-1")


def test_any_of_a_thousand_optional_keys_may_come_next():
    schema = {"properties": {f"field_{i}": FLAG for i in range(1000)}, "additionalProperties": False}
    assert passes(schema, {"field_0": True, "field_999": False}) and not passes(schema, {"field_1000": True})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"items": TEXT, "uniqueItems": True}, ["a", "b"], ["a", "a"]),
        ({"items": [{"multipleOf": 0.01}, TEXT], "not": {"minItems": 3}}, [0.07, "a"], [1, "a", 1]),
        ({"contains": {"const": 1}}, [2, 1], [2]),
        (TEXT | {"pattern": EMAIL}, "a.b@c.de", "a..b@c.de"),
        (TEXT | {"pattern": r"^(\p{L})\1\b"}, "aa", "ab"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"properties": {"a": {}, "b": {}}, "minProperties": 1}, {"b": 1}, {}),
        ({"properties": {"if": {}}, "propertyNames": {"maxLength": 2}}, {"if": 1}, {"abc": 1}),
        ({"patternProperties": {"^a": DIGIT, "b$": {"const": 1}}}, {"ab": 1, "a": 2}, {"ab": 2}),
        ({"patternProperties": {"^(?!x)": FLAG}, "additionalProperties": False}, {"a": True}, {"x": True}),
        ({"patternProperties": {"^(?!x)": FLAG}, "additionalProperties": TEXT}, {"x": "a"}, {"a": "a"}),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1}, {"a": 1, "b": 1}),
        ({"items": {"type": "number", "maximum": 1e30}}, [1.5], [1e31]),
        ({"items": {"minimum": 0, "exclusiveMinimum": True}, "uniqueItems": True}, [1], [0]),
        ({"properties": {"a": {"maxLength": 1.0, "required": True}}}, {"a": "b"}, {}),
        ({"items": TEXT | {"nullable": True}}, [None, "a"], [1]),
    ],
    ids=json.dumps,
)
def test_the_rest_is_checked_on_the_finished_answer(schema, good, bad):
    assert passes(schema, good) and not passes(schema, bad)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"name": "string", "total": 0, "title": "x"}, "would allow any answer"),
        ({"name": "bill", "schema": "{}"}, "would allow any answer"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "back to itself"),
        (TEXT | {"pattern": "(?=a"}, "not valid"),
        (TEXT | {"pattern": r"\b((a{999}){999}){999}"}, "repeats too often"),
        ({"properties": dict.fromkeys(map(str, range(3001)), True)}, "3,001 optional keys"),
        ({"contains": 5}, "not valid"),
    ],
)
def test_what_cannot_work_is_refused_before_generating(schema, words):
    with pytest.raises(InputError, match=words):
        tools()[0].compile(schema)


def test_a_check_fetches_nothing_and_cannot_run_for_ever():
    for schema, text, words in [
        ({"not": {"$ref": "other.json"}}, "1", "Unresolvable"),
        ({"pattern": r"^(?=b)|^(a|aa)+$"}, json.dumps("a" * 80 + "!"), "too long"),
    ]:
        with pytest.raises(GenerationError, match=words):
            tools()[0].compile(schema).check_finished(text)


def test_a_broken_rule_is_an_error_that_shows_the_answer_unless_it_was_cut_short():
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    with load("llama") as model:
        with pytest.raises(GenerationError, match=r"uniqueItems.*The answer was: \[null, ?null\]"):
            model.generate("Hi", json_schema=schema)
        assert model.generate("Hi", json_schema=schema, max_tokens=3).finish_reason == "length"
        assert model.generate("Hi", json_schema=schema, stop=",").text == "[null"
