"""The official client against a real server process. The library gives the expected answers."""

import asyncio
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.server.harness import HELLO, KEY, about, data_url, picture


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]
    indoors: bool


class Trip(BaseModel):
    start: Place
    end: Place | None


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def with_definition(name, values):
    """Every such tool calls its definition Value, so they clash unless each keeps its own."""
    schema = {"properties": {"value": {"$ref": "#/$defs/Value"}}, "required": ["value"]}
    return tool(name, schema | {"additionalProperties": False, "$defs": {"Value": {"enum": values}}})


TOOLS = [with_definition("paint", ["red", "blue"]), with_definition("count", [1, 2])]


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as opened:
        yield opened


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields)


def streamed(client, messages=HELLO, **fields):
    """The completion that the client itself assembles from a stream."""
    with client.chat.completions.stream(model="any", messages=messages, **fields) as stream:
        return stream.until_done().current_completion_snapshot


def calls_of(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()]


def test_an_answer_about_an_image_is_the_librarys(client, model):
    expected = model.generate("What is this?", [picture()], max_tokens=12)
    assert expected.text != model.generate("What is this?", [picture(1)], max_tokens=12).text
    completion = chat(client, about(data_url(picture(), "image/jpeg")), max_completion_tokens=12)
    assert (completion.object, completion.model) == ("chat.completion", model.name)
    assert completion.choices[0].message.content == expected.text
    assert completion.choices[0].finish_reason == expected.finish_reason
    assert completion.usage.prompt_tokens == expected.prompt_tokens
    assert completion.usage.total_tokens == expected.prompt_tokens + len(expected.token_ids)


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_has_the_shape_that_clients_expect(client, model, include_usage):
    chunks = list(chat(client, max_tokens=12, stream=True, stream_options={"include_usage": include_usage}))
    expected = model.generate(HELLO, max_tokens=12)
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], len(expected.token_ids))
    assert all(chunk.usage is None for chunk in chunks)
    choices = [chunk.choices[0] for chunk in chunks]
    assert len(choices) > 4
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert "".join(choice.delta.content or "" for choice in choices) == expected.text


def test_the_async_client_runs_requests_together(server, model):
    questions = [[{"role": "user", "content": f"Question {i}"}] for i in range(6)]

    async def ask(client, messages, stream):
        response = await chat(client, messages, max_tokens=6, stream=stream)
        if not stream:
            return response.choices[0].message.content
        return "".join([chunk.choices[0].delta.content or "" async for chunk in response])

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
            return await asyncio.gather(*(ask(client, q, i % 2 == 0) for i, q in enumerate(questions)))

    assert asyncio.run(ask_all()) == [model.generate(q, max_tokens=6).text for q in questions]


def test_parse_follows_a_strict_schema_with_definitions(client):
    completion = client.chat.completions.parse(model="any", messages=HELLO, response_format=Trip)
    assert isinstance(completion.choices[0].message.parsed, Trip)


def test_json_object_opens_an_object(client):
    completion = chat(client, response_format={"type": "json_object"}, max_tokens=4)
    assert completion.choices[0].message.content.startswith(('{"', "{}"))


@pytest.mark.parametrize("ask", [chat, streamed])
def test_a_required_call_keeps_each_tools_own_definitions(client, ask):
    completion = ask(client, tools=TOOLS, tool_choice="required", n=12, temperature=50, seed=0)
    calls = [call for choice in completion.choices for call in calls_of(choice)]
    assert len(calls) == 12
    assert {name for name, _ in calls} == {"paint", "count"}
    for name, arguments in calls:
        assert arguments["value"] in {"paint": ("red", "blue"), "count": (1, 2)}[name]
    assert {choice.finish_reason for choice in completion.choices} == {"tool_calls"}
    assert len({choice.message.tool_calls[0].id for choice in completion.choices}) == 12


def test_a_named_call_is_parsed_and_its_result_can_be_sent_back(client):
    fields = {"model": "any", "tools": [openai.pydantic_function_tool(kind) for kind in (Place, Trip)]}
    named = {"type": "function", "function": {"name": "Trip"}}
    first = client.chat.completions.parse(messages=HELLO, tool_choice=named, **fields)
    message = first.choices[0].message
    assert message.content is None
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Trip)

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Booked."}
    second = client.chat.completions.create(messages=[*HELLO, message, result], max_tokens=1, **fields)
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + len(
        message.tool_calls[0].function.arguments
    )


@pytest.mark.parametrize("ask", [chat, streamed])
def test_a_tool_with_no_parameters_gets_an_empty_object(client, ask):
    completion = ask(
        client, tools=[{"type": "function", "function": {"name": "ring"}}], tool_choice="required"
    )
    assert calls_of(completion.choices[0]) == [("ring", {})]


def test_a_stop_string_does_not_cut_a_required_call(client):
    (choice,) = chat(client, tools=TOOLS[:1], tool_choice="required", stop="val").choices
    assert calls_of(choice)[0][1]["value"] in ("red", "blue")


def test_a_call_that_is_cut_short_says_so(client):
    completion = chat(client, tools=TOOLS, tool_choice="required", max_tokens=34)
    assert completion.choices[0].finish_reason == "length"


@pytest.mark.parametrize("ask", [chat, streamed])
def test_auto_reads_the_calls_that_the_model_writes(client, ask):
    written = (
        'Sure.\n<tool_call>\n{"name": "paint", "arguments": {"value": "red"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "count", "arguments": {"value": 2}}\n</tool_call>'
    )
    (choice,) = ask(client, tools=TOOLS, extra_body={"choices": [written]}).choices
    assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
    assert calls_of(choice) == [("paint", {"value": "red"}), ("count", {"value": 2})]


def test_auto_with_a_format_gives_either_a_call_or_the_format(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": Place.model_json_schema()}}
    wanted["json_schema"]["schema"]["additionalProperties"] = False
    choices = chat(client, tools=TOOLS, response_format=wanted, n=8, temperature=50, seed=0).choices
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    for choice in choices:
        assert calls_of(choice) or Place.model_validate_json(choice.message.content)


def test_tools_reach_the_template_unless_the_choice_is_none(client, model):
    def prompt_tokens(choice):
        return chat(client, tools=TOOLS, tool_choice=choice, max_tokens=1).usage.prompt_tokens

    assert prompt_tokens("auto") == model.generate(HELLO, tools=TOOLS, max_tokens=1).prompt_tokens
    assert prompt_tokens("none") == model.generate(HELLO, max_tokens=1).prompt_tokens < prompt_tokens("auto")


@pytest.mark.parametrize("ask", [chat, streamed])
def test_n_answers_differ_and_a_seed_repeats_them(client, model, ask):
    completion = ask(client, n=3, seed=7, temperature=1, max_tokens=8)
    expected = [model.generate(HELLO, seed=seed, temperature=1, max_tokens=8).text for seed in (7, 8, 9)]
    assert [choice.message.content for choice in completion.choices] == expected
    assert len(set(expected)) == 3


@pytest.mark.parametrize("ask", [chat, streamed])
def test_logprobs_are_the_librarys(client, model, ask):
    scored = ask(client, max_tokens=8, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    expected = model.generate(HELLO, max_tokens=8, logprobs=3).logprobs
    assert [token.bytes for token in scored] == [list(token.utf8) for token in expected]
    for token, wanted in zip(scored, expected, strict=True):
        got = [token.logprob, *(other.logprob for other in token.top_logprobs)]
        assert got == pytest.approx([wanted.logprob, *(other.logprob for other in wanted.top)], abs=1e-3)


def test_a_resent_history_is_cached(client):
    history = about(data_url(picture(5)))
    first = chat(client, history, max_tokens=3)
    history += [first.choices[0].message, *about(data_url(picture(6)), "And this?")]
    second = chat(client, history, max_tokens=3)
    assert first.usage.prompt_tokens - 16 < second.usage.prompt_tokens_details.cached_tokens


@pytest.mark.filterwarnings("ignore:deprecated")
def test_text_completions_continue_raw_prompts(client, model):
    prompts = ["Once upon", "The end"]
    expected = [model.generate(prompt, raw=True, max_tokens=16) for prompt in prompts]
    completion = client.completions.create(model="any", prompt=prompts, n=2, echo=True)
    texts = [prompt + answer.text for prompt, answer in zip(prompts, expected, strict=True)]
    assert [choice.text for choice in completion.choices] == [texts[0], texts[0], texts[1], texts[1]]
    assert [choice.index for choice in completion.choices] == [0, 1, 2, 3]
    assert completion.usage.prompt_tokens == sum(answer.prompt_tokens for answer in expected)


@pytest.mark.parametrize("logprobs", [None, 2])
@pytest.mark.filterwarnings("ignore:deprecated")
def test_text_completions_stream(client, model, logprobs):
    expected = model.generate("Once upon", raw=True, max_tokens=16, logprobs=logprobs)
    stream = client.completions.create(model="any", prompt="Once upon", logprobs=logprobs, stream=True)
    choices = [chunk.choices[0] for chunk in stream]
    assert "".join(choice.text for choice in choices) == expected.text
    assert choices[-1].finish_reason == expected.finish_reason
    scores = [score for choice in choices if choice.logprobs for score in choice.logprobs.token_logprobs]
    assert scores == pytest.approx([token.logprob for token in expected.logprobs or ()], abs=1e-3)


def test_models_lists_the_one_model(client, model):
    assert [card.id for card in client.models.list()] == [model.name]
    assert client.models.retrieve(model.name).context == model.context
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_errors_become_the_clients_own(client):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, temperature=-1, stream=True)
    assert caught.value.param == "temperature"
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="wrong"))
