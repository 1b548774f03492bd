"""Reading tool calls out of text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlook._server.protocol.calls import CallPart, ForcedCall, OptionalCalls
from tests.support.checkpoints import published
from tests.support.tokens import tiny_tokenizer

F = '{"name": "f", "arguments": {"a": 1}}'
G = '{"name": "g", "parameters": {"b": "</tool_call>"}}'
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", '{"b": "</tool_call>"}')
TYPED = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "items": {"type": "array"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
        "code": {"$ref": "#/$defs/Code"},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"Code": {"enum": ["01", "2"]}},
}


def xml(name, **values):
    blocks = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{blocks}</function>\n</tool_call>"


def read(reader, pieces, complete=True):
    content, calls = "", []
    for part in [part for piece in pieces for part in reader.push(piece)] + reader.finish(complete=complete):
        if isinstance(part, str):
            content += part
        elif part.name:
            calls.append((part.name, part.arguments))
        else:
            calls[-1] = (calls[-1][0], calls[-1][1] + part.arguments)
    return content, calls


def optional(parallel=True):
    return OptionalCalls({"f": {}, "g": {}, "h": TYPED}, parallel=parallel)


@pytest.mark.parametrize("cut", [list, lambda text: [text]], ids=["characters", "whole"])
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{F}\n</tool_call>", "", [CALL_F]),
        (
            f"Let me see.\n<tool_call>{F}</tool_call>\n<tool_call>{G}</tool_call>\n",
            "Let me see.",
            [CALL_F, CALL_G],
        ),
        (f"<tool_call>{F}", "", [CALL_F]),
        ('<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [CALL_F]),
        (f"\n{G}", "", [CALL_G]),
        (f"```json\n{F}\n```", "", [CALL_F]),
        (f"So.\n\n{xml('f', a=1)}\n{xml('g')}\n", "So.", [CALL_F, ("g", "{}")]),
        ("<tool_call><function=f><parameter=a>1</parameter>", "", [CALL_F]),
        ("<tool_call><function=f><parameter=a>\n1\n</function></tool_call>", "", [CALL_F]),
        (
            "<|tool_call>call:f{a:1}<tool_call|><|tool_call>call:g{}<tool_call|>Ok",
            "Ok",
            [CALL_F, ("g", "{}")],
        ),
        ('<|tool_call>call:f{ "a": "\\\\\\"}", }', "", [("f", '{"a": "\\\\\\"}"}')]),
        (f"<|python_tag|>{F}; {G}", "", [CALL_F, CALL_G]),
        (f"[TOOL_CALLS] [{F}, {G}]", "", [CALL_F, CALL_G]),
    ],
)
def test_calls_are_found(text, content, calls, cut):
    assert read(optional(), cut(text)) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        " 1 < 2, and <tool is a word. ",
        '{"name": "f"}',
        '{"name": "unknown", "arguments": {}}',
        '{"name": ["f"], "arguments": {}}',
        '<tool_call>{"name": "f", "argum',
        f"It could be {F}",
        f"{F} is how a call looks.",
        "[{" * 5000,
        xml("unknown", a=1),
        "<|tool_call>call:unknown{}<tool_call|>",
        "<tool_call>\n<function=f",
        "```json\n[1]\n```",
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_call_stays_content(text):
    assert read(optional(), text) == (text, [])


def test_content_is_not_held_back():
    assert optional().push("Hello") == ["Hello"]


def test_parallel_calls_can_be_switched_off():
    assert read(optional(parallel=False), f"{F}\n{G}") == ("", [CALL_F])
    assert read(optional(parallel=False), xml("f", a=1) + xml("g", b=2)) == ("", [CALL_F])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *(("text", text, text) for text in ("5", "null", "", '"a"', "\n  é\\\n", "</parameter> is a tag")),
        *(("count", "3", 3), ("count", "3.0", 3), ("count", "three", "three"), ("ratio", "0.5", 0.5)),
        *(("ratio", "NaN", "NaN"), ("flag", "true", True), ("flag", "False", False)),
        *(("items", '[1, "a"]', [1, "a"]), ("items", "['a', None]", ["a", None])),
        *(
            ("note", "null", None),
            ("note", "None", None),
            ("note", "None yet", "None yet"),
            ("note", "7", "7"),
        ),
        *(("either", "7", 7), ("either", "true", "true"), ("code", "2", "2"), ("loop", "2", 2)),
        *(("unlisted", '{"a": 1}', {"a": 1}), ("unlisted", "a b", "a b")),
    ],
)
def test_xml_arguments_are_typed_by_the_tools_schema(key, written, value):
    text = xml("h", **{key: written})
    expected = "", [("h", json.dumps({key: value}, ensure_ascii=False))]
    assert read(optional(), text) == read(optional(), [text]) == expected


@pytest.mark.parametrize(
    "start", ["<tool_call>\n<function=h>\n<parameter=text>\nDear", '<|tool_call>call:h{text:<|"|>Dear']
)
def test_arguments_stream_and_a_cut_call_is_left_unfinished(start):
    reader = optional()
    assert "".join(part.arguments for part in reader.push(start)) == '{"text": "Dear'
    assert reader.push(" Sam") == [CallPart(None, " Sam")]
    assert reader.finish(complete=False) == []


@pytest.mark.parametrize("name", ["Qwen3.5-9B", "Qwen3.6-35B-A3B", "gemma-4-E2B-it"])
def test_calls_that_a_published_template_writes_are_read_back(name):
    nested = [{"a b": [1, -2.5e-07, None], "c": {}}, "x, y: {z}]", []]
    arguments = {"count": 2, "flag": True, "items": nested, "note": None, "text": '10\n"é" \\n'}
    calls = [{"function": {"name": "h", "arguments": arguments}}] * 2
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    template = (published(name) / "chat_template.jinja").read_text()
    text = tiny_tokenizer().apply_chat_template(chat, chat_template=template, tokenize=False)
    _, found = read(optional(), text)
    assert [(name, json.loads(written)) for name, written in found] == [("h", arguments)] * 2


FRAGMENTS = ["<tool_call>", "</tool_call>", "<tool", "<", F, G, " ", "\n", "a", "{", "[", "<|python_tag|>"]
FRAGMENTS += [
    "<tool_call><function=h>",
    "<parameter=text>",
    "<parameter=note>",
    "</parameter>",
    "</function>",
]
FRAGMENTS += ["<|tool_call>call:f{", '<|"|>', '"', "\\", ":", ",", "}", "null", "<tool_call|>"]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_the_result_does_not_depend_on_the_pieces(fragments):
    text = "".join(fragments)
    content, calls = read(optional(), [text])
    assert read(optional(), text) == read(optional(), fragments) == (content, calls)
    assert calls or content == text


@given(
    st.dictionaries(st.text("a}", max_size=2), st.sampled_from([{}, {"a": {}}, "}", 1])), st.integers(1, 80)
)
def test_a_forced_call_streams_exactly_its_arguments(arguments, step):
    text = json.dumps({"name": "f", "arguments": arguments})
    pieces = [text[start : start + step] for start in range(0, len(text), step)]
    assert read(ForcedCall(), pieces) == ("", [("f", json.dumps(arguments))])


def test_a_forced_call_that_is_cut_short_keeps_what_it_has():
    cut = '{"name":"f","arguments":{"a":{}'
    assert read(ForcedCall(), cut, complete=False) == ("", [("f", '{"a":{}')])
