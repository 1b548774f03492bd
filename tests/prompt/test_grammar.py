import functools
import itertools
import json
import re
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pydantic
import pytest

from fastlook import GenerationError, InputError, LimitError, Limits
from fastlook._prompt.detokenizer import Vocabulary
from fastlook._prompt.grammar import Grammars
from tests.prompt.support import both_kinds, byte_level
from tests.support.command import python

pytest.importorskip("llguidance")
VOCAB_SIZE = 333


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    name: str = pydantic.Field(max_length=4)


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    visitors: list[Cat] = pydantic.Field(max_length=2)


def checkpoint(make):
    ends = frozenset({make().eos_token_id, make().bos_token_id})
    return SimpleNamespace(name="test", tokenizer=make(), eos_token_ids=ends)


@functools.cache
def grammars(make=byte_level):
    return Grammars(checkpoint(make), VOCAB_SIZE, Limits(max_schema_bytes=2000))


def allowed(grammar):
    row = np.full(-(-VOCAB_SIZE // 32), -1, np.int32)
    grammar.fill_mask(row)
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def random_answer(make, seed, **constraint):
    """What a model that loves whitespace, and is otherwise random, would write."""
    grammar, vocabulary = grammars(make).compile(**constraint), Vocabulary(checkpoint(make), VOCAB_SIZE)
    random, answer = np.random.default_rng(seed), b""
    while not grammar.complete:
        tokens = allowed(grammar)
        token = int(random.choice([t for t in tokens if vocabulary.token_bytes(t).isspace()] or tokens))
        grammar.accept(token)
        if token in checkpoint(make).eos_token_ids:
            break
        answer += vocabulary.token_bytes(token)
        assert len(answer) < 200
    return answer.decode()


@both_kinds
def test_answers_follow_a_pydantic_class(make):
    homes = [Home.model_validate_json(random_answer(make, seed, json_schema=Home)) for seed in range(12)]
    assert {type(home.pet) for home in homes} == {Cat, Dog}


def test_whitespace_cannot_run_on_even_if_the_schema_asks():
    schema = {"type": "array", "items": {"enum": [1]}, "minItems": 2, "maxItems": 2}
    loose = schema | {"x-guidance": {"whitespace_pattern": " +", "whitespace_flexible": True}}
    assert {random_answer(byte_level, 0, json_schema=each) for each in (schema, loose)} == {"[1, 1]"}


@both_kinds
def test_answers_follow_a_regex_or_are_one_of_the_choices(make):
    pattern, choices = r"[a-c]{2}/\d\.(中|😀)", ["a", "ab", 'say "a|b"\\.*', "中\n\x7f", "<s>"]
    assert all(re.fullmatch(pattern, random_answer(make, seed, regex=pattern)) for seed in range(5))
    assert {random_answer(make, seed, choices=choices) for seed in range(60)} == set(choices)


@both_kinds
def test_every_end_token_is_allowed_once_the_answer_may_end(make):
    grammar, ends = grammars(make).compile(regex="ab?"), checkpoint(make).eos_token_ids
    a, b = make().convert_tokens_to_ids(["a", "b"])
    assert not ends & set(allowed(grammar))
    grammar.accept(a)
    assert ends | {b} <= set(allowed(grammar)) and not grammar.complete
    grammar.accept(b)
    assert grammar.complete and set(allowed(grammar)) == ends


@both_kinds
def test_a_format_may_force_the_text_of_a_control_token(make):
    text = f"a {make().eos_token} b"
    assert random_answer(make, 0, choices=[text]) == text


@both_kinds
@pytest.mark.parametrize(
    ("form", "bare"),
    [
        ({"choices": ["a", "b"]}, {"a", "b"}),
        ({"regex": "^a?$"}, {"", "a"}),
        ({"regex": ""}, {""}),
        ({"json_schema": {"enum": [1, "a"]}}, {"1", '"a"'}),
    ],
)
def test_a_format_begins_with_its_lead(make, form, bare):
    def answers(**lead):
        return {random_answer(make, seed, **form, **lead) for seed in range(16)}

    assert answers(lead="\n") == {f"\n{text}" for text in bare}
    assert answers(may_lead=True) == {f" {text}" for text in bare}


def test_a_space_that_the_format_allows_is_no_lead():
    assert grammars().compile(choices=["a", " b"], may_lead=True).lead == ""
    assert random_answer(byte_level, 0, regex=" ?a", lead=" ") == "  a"


def test_a_schema_is_compiled_once_and_its_answers_are_independent(monkeypatch):
    schema = {"enum": ["cached"]}
    first = grammars().compile(json_schema=schema)
    start = allowed(first)
    first.accept(start[0])
    monkeypatch.setattr("fastlook._prompt.grammar._new_grammar", None)
    assert allowed(grammars().compile(json_schema=json.loads(json.dumps(schema)))) == start != allowed(first)


def test_a_token_outside_the_mask_is_an_error():
    with pytest.raises(GenerationError, match="format"):
        grammars().compile(regex="a+").accept(byte_level().convert_tokens_to_ids("z"))


@pytest.mark.parametrize(
    ("param", "value"),
    [
        *(("json_schema", bad) for bad in ("{}", int, {"type": "nothing"}, {"const": {1}}, {"enum": []})),
        *(("json_schema", bad) for bad in ({"$ref": "#/$defs/missing"}, {"const": "\ud800"}, {"$ref": "#"})),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}),
        ("json_schema", {"minimum": float("nan")}),
        *(("regex", bad) for bad in ("(", "(?=a)b", 5, "\ud800", r"[^\s\S]")),
        *(("choices", bad) for bad in ("yes", [], [""], [1], ["\ud800"])),
    ],
    ids=ascii,
)
def test_a_bad_format_is_refused_by_name(param, value):
    with pytest.raises(InputError, match=param) as refusal:
        grammars().compile(**{param: value})
    assert refusal.value.param == param and "\n" not in str(refusal.value)


def test_oversized_and_doubled_formats_are_refused():
    with pytest.raises(LimitError, match="max_schema_bytes") as refusal:
        grammars().compile(json_schema={"description": "a" * 2000})
    assert refusal.value.param == "json_schema"
    with pytest.raises(InputError, match="only one of regex and choices"):
        grammars().compile(regex="a", choices=["a"])


DEEP_SCHEMAS = """
from tests.prompt.test_grammar import *
from fastlook import InputError
large = Grammars(checkpoint(byte_level), VOCAB_SIZE, Limits())
def nested(depth, schema):
    return schema if not depth else {"items": nested(depth - 1, schema)}
for count, depth in ((7500, 0), (350, 60)):
    chain = {str(i): nested(depth, {"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    try:
        grammar = large.compile({"$ref": "#/$defs/0", "$defs": chain | {str(count): {"type": "null"}}})
        grammar.fill_mask(np.zeros(11, np.int32))
    except LimitError:
        raise
    except InputError:
        pass
"""


def test_the_deepest_schemas_within_the_limit_do_not_end_the_process():
    python("-c", DEEP_SCHEMAS)


@pytest.mark.parametrize(
    "given",
    [
        {"regex": "a?" * 9000},
        {"json_schema": {"prefixItems": [{"type": "string", "pattern": "a?" * 3000}] * 3}},
        {"json_schema": {"patternProperties": {"a?" * 9000: {}}}},
    ],
)
def test_long_regexes_are_refused_before_they_take_gigabytes(given):
    with pytest.raises(LimitError, match="18,000 characters of regular"):
        Grammars(checkpoint(byte_level), VOCAB_SIZE, Limits()).compile(**given)


def test_grammars_that_were_slow_to_compile_do_not_pile_up(monkeypatch):
    clock = itertools.count(step=1.5)
    monkeypatch.setattr("fastlook._prompt.grammar.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    slow = Grammars(checkpoint(byte_level), VOCAB_SIZE, Limits())
    for letter in "abcd":
        slow.compile(regex=letter)
    assert [key[:2] for key in slow._cache] == [("regex", "c"), ("regex", "d")]
