"""/v1/responses through the official client, which is made to check every object against its types."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

import fastlook
from tests.server.harness import KEY, data_url, document, picture

PAINT = {
    "type": "function",
    "name": "paint",
    "parameters": {
        "properties": {"in": {"enum": ["red"]}},
        "required": ["in"],
        "additionalProperties": False,
    },
}
RING = {"type": "function", "name": "ring"}


class Colour(BaseModel):
    name: Literal["red", "blue"]


def client_at(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(server):
    with client_at(server.url) as opened:
        yield opened


def whole(client, **fields):
    return client.responses.create(model="any", **fields)


def streamed(client, **fields):
    """The last event's response, once the deltas are seen to add up to it."""
    with client.responses.stream(model="any", **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for item in response.output:
        deltas = [
            event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id
        ]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    return response


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_an_answer_about_a_picture_and_a_file_is_the_librarys(client, model, ask):
    images = [{"type": "image", "image": each} for each in (picture(5), *fastlook.read_pages(document(2)))]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [*images, "Well?"]}]
    expected = model.generate(messages, max_tokens=6)
    content = [
        {"type": "input_image", "image_url": data_url(picture(5)), "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": data_url(document(2), "application/pdf")},
        {"type": "input_text", "text": "Well?"},
    ]
    response = ask(
        client, instructions="Be brief.", input=[{"role": "user", "content": content}], max_output_tokens=6
    )
    assert (response.output_text, response.usage.input_tokens) == (expected.text, expected.prompt_tokens)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_schema_is_parsed(client):
    parsed = client.responses.parse(model="any", input="Colour?", text_format=Colour, store=False)
    with client.responses.stream(model="any", input="Colour?", text_format=Colour) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert isinstance(parsed.output_parsed, Colour) and parsed.status == "completed"


@both_ways
@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "paint"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "paint"}]},
    ],
)
def test_a_call_and_its_result_go_round(client, model, ask, choice):
    question = {"role": "user", "content": "Paint."}
    (call,) = ask(client, input=[question], tools=[RING, PAINT], tool_choice=choice).output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "paint", {"in": "red"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    called = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "paint", "arguments": call.arguments}}],
    }
    expected = model.generate([question, called, {"role": "tool", "content": "Done."}], max_tokens=4)
    response = ask(client, input=[question, call, result], max_output_tokens=4)
    assert (response.output_text, response.usage.input_tokens) == (expected.text, expected.prompt_tokens)


@both_ways
def test_thoughts_are_an_item_that_can_be_sent_back(thinker, ask):
    options = {"max_thinking_tokens": 6, "choices": ["Yes"]}
    expected = thinker.model.generate("Hi", thinking=True, **options)
    with client_at(thinker.url) as client:
        response = ask(client, input="Hi", reasoning={"effort": "low"}, extra_body=options)
        thoughts, _ = response.output
        assert (thoughts.content[0].text, response.output_text) == (expected.reasoning, "Yes")
        assert response.usage.output_tokens_details.reasoning_tokens == 7
        question = {"role": "user", "content": "Hi"}
        again = ask(client, input=[question, *response.output, question], max_output_tokens=1)
    said = {"role": "assistant", "content": "Yes", "reasoning_content": expected.reasoning}
    assert (
        again.usage.input_tokens
        == thinker.model.generate([question, said, question], max_tokens=1).prompt_tokens
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"content": "Hi"}]}, "input[0].role"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]},
            "input[0].content[0]",
        ),
        (
            {"input": [{"role": "user", "content": ["a", {"type": "input_file", "file_data": "AAAA"}]}]},
            "input[0].content[1]",
        ),
        ({"input": "x" * 5000}, "input"),
        ({"tools": [{"type": "web_search", "name": "a"}]}, "tools[0].type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "cat"}}}}, "text.format"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        whole(client, **{"input": "Hi", "max_output_tokens": 1} | fields)
    assert refused.value.param == param and param in refused.value.message
