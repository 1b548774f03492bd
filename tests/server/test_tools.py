"""Offering tools: through the prompt, a subset of them, and with older clients' messages."""

import json

import pytest

from tests.prompt.support import loaded_with, scripted, tokenizer_with
from tests.server.harness import CHAT, HELLO, error_of, serving
from tests.support.checkpoints import published
from tests.support.tokens import TEMPLATE

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("ring", "zoom", "pan")]
RING = '{"name": "ring", "arguments": {}}'


@pytest.fixture(scope="module")
def plain():
    """A server whose model's template has no tools, and the messages that the model was last given."""
    with loaded_with(tokenizer_with(), TEMPLATE) as model, serving(model) as http:
        build, prompts = model._prompts.build, []
        model._prompts.build = lambda *given, **more: prompts.append(built := build(*given, **more)) or built

        def ask(messages=HELLO, **fields):
            response = http.post(
                CHAT, json={"messages": messages, "tools": TOOLS, "max_tokens": 60, **fields}
            )
            return response, model._vocabulary.spelled(prompts[-1].token_ids) if prompts else ""

        yield ask


def called(response):
    choices = response.json()["choices"]
    return {call["function"]["name"] for each in choices for call in each["message"].get("tool_calls", ())}


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_tools_are_offered_in_the_prompt_where_the_template_has_none(plain):
    response, prompt = plain(choices=[RING])
    assert called(response) == {"ring"} and prompt.index("system") < prompt.index("zoom") < prompt.index(
        "Hello"
    )
    response, prompt = plain([{"role": "system", "content": "Be brief."}, *HELLO], choices=["Hi"])
    assert response.json()["choices"][0]["message"]["content"] == "Hi"
    assert prompt.count("system") == 1 and "Be brief.\n\nYou may call" in prompt


def test_allowed_tools_narrow_the_calls(plain):
    response, _ = plain(tool_choice=allowed("required", *TOOLS[1:]), n=10, temperature=50, seed=0)
    assert called(response) == {"zoom", "pan"}
    response, prompt = plain(tool_choice=allowed("auto", TOOLS[1]), choices=[RING])
    assert response.json()["choices"][0]["message"]["content"] == RING and "ring" not in prompt
    for choice in (allowed("auto", {"function": {"name": "other"}}), allowed("required"), "allowed_tools"):
        assert error_of(plain(tool_choice=choice)[0], 400)["param"] == "tool_choice"


def test_the_role_function_and_its_call_reach_the_model(plain):
    call = {"role": "assistant", "content": None, "function_call": {"name": "old", "arguments": '{"a": 1}'}}
    response, prompt = plain(
        [*HELLO, call, {"role": "function", "name": "old", "content": "Done."}], max_tokens=1
    )
    assert response.status_code == 200
    assert prompt.index(json.dumps({"name": "old", "arguments": {"a": 1}})) < prompt.index("Done.")


def test_gemmas_call_markers_stay_in_the_text_when_tools_are_given():
    tokenizer = tokenizer_with(special=["<|tool_call>", "<tool_call|>", '<|"|>'])
    template = (published("gemma-4-E2B-it") / "chat_template.jinja").read_text()
    written = '<|tool_call>call:ring{who:<|"|>Sam<|"|>}<tool_call|>'
    call = {"id": "a", "function": {"name": "ring", "arguments": '{"who": "Sam"}'}}
    chat = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    chat.append({"role": "tool", "tool_call_id": "a", "content": "Busy"})
    with loaded_with(tokenizer, template) as model:
        reply = tokenizer.encode(written, add_special_tokens=False)
        assert "".join(scripted(model, reply, chat, tools=TOOLS)) == written
        prompt = tokenizer.decode(model._prompts.build(chat, tools=TOOLS).token_ids)
    assert prompt.endswith(written + '<|tool_response>response:ring{value:<|"|>Busy<|"|>}<tool_response|>')
