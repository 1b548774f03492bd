"""Reading tool calls out of text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastlook._server.protocol.calls import ForcedCall, OptionalCalls

F = '{"name": "f", "arguments": {"a": 1}}'
G = '{"name": "g", "parameters": {"b": "</tool_call>"}}'
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", '{"b": "</tool_call>"}')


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
    return OptionalCalls({"f", "g"}, parallel=parallel)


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
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_call_stays_content(text):
    assert read(optional(), text) == (text, [])


def test_content_is_not_held_back():
    assert optional().push("Hello") == ["Hello"]


def test_parallel_calls_can_be_switched_off():
    assert read(optional(parallel=False), f"{F}\n{G}") == ("", [CALL_F])


FRAGMENTS = ["<tool_call>", "</tool_call>", "<tool", "<", F, G, " ", "\n", "a", "{", "[", "<|python_tag|>"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=7))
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
