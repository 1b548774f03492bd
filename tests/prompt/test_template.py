"""No message may be lost, whatever the template reads."""

import json

import pytest

from fastlook import FastlookWarning, InputError
from tests.prompt.support import builder_for, byte_level
from tests.support.checkpoints import published
from tests.support.oracle import random_image
from tests.support.tokens import IMAGE

TOOL = {"type": "function", "function": {"name": "weather", "description": "Ends with <|im_end|>"}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
CONVERSATION = [
    {"role": "developer", "content": "one"},
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "two"}, "three"]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "four"},
    {"role": "system", "content": "five"},
    {"role": "user", "content": "six"},
    {"role": "assistant", "content": ["seven", "eight"]},
    {"role": "user", "content": "nine"},
]
WORDS = ["one", "two", "three", "weather", "Oslo", "four", "five", "six", "seven", "eight", "nine"]
PARTS = "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
TURNS = {
    "lists alone": PARTS,
    "strings alone": "{{ m.content + '.' }}",
    "prints a list": "{{ m.content }}",
    "skips a list": "{{ m.content if m.content is string }}",
    "first part alone": "{% if m.role == 'user' %}" + PARTS + "{% else %}{{ m.content[0].text }}{% endif %}",
    "skips other roles": "{% if m.role in ['user', 'assistant'] %}" + PARTS + "{% endif %}",
    "strict turns": "{{ raise_exception('no') if (m.role == 'user') != loop.index % 2 }}{{ m.content }}",
}


def looped(turn):
    return "{% for m in messages %}[{{ m.role }}]" + turn + "{% endfor %}"


def published_template(name):
    if (published(name) / "chat_template.jinja").exists():
        return (published(name) / "chat_template.jinja").read_text()
    if (published(name) / "chat_template.json").exists():
        return json.loads((published(name) / "chat_template.json").read_text())["chat_template"]
    return json.loads((published(name) / "tokenizer_config.json").read_text())["chat_template"]


def rendered(template, prompt, images=None, family="llava", **options):
    builder = builder_for(family, chat_template=template, tokenizer=byte_level())
    return byte_level().decode(builder.build(prompt, images, **options).token_ids)


def assert_says_everything(text):
    places = [text.index(word) for word in WORDS]
    assert places == sorted(places)
    assert "'type'" not in text


@pytest.mark.parametrize("turn", TURNS.values(), ids=TURNS)
def test_every_message_reaches_the_model(turn):
    text = rendered(looped(turn), CONVERSATION, random_image(40, 40))
    assert_says_everything(text)
    assert text.count(IMAGE) == 16


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("llava-1.5-7b-hf", "llava"),
        ("llava-v1.6-mistral-7b-hf", "llava"),
        ("Qwen2.5-VL-7B-Instruct", "qwen3_vl"),
        ("Qwen3-VL-8B-Instruct", "qwen3_vl"),
    ],
)
def test_every_message_reaches_the_model_through_published_templates(name, family):
    assert_says_everything(rendered(published_template(name), CONVERSATION, random_image(40, 40), family))


def test_a_template_that_reads_the_messages_gets_them_unchanged():
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "user", "tool")]
    assert (
        rendered(looped("{{ m.content + '.' }}"), messages, family="llama")
        == "[system]s.[user]u.[user]u.[tool]t."
    )


def test_tool_calls_and_results_get_transformers_ids():
    template, tokenizer = published_template("Qwen3-VL-8B-Instruct"), byte_level()
    call = CALL | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    tools = [{"type": "function", "function": {"name": "weather"}}]
    question, result = {"role": "user", "content": "Rain?"}, CONVERSATION[3]
    expected = tokenizer.apply_chat_template(
        [question, {"role": "assistant", "content": "", "tool_calls": [call]}, result],
        tools=tools,
        chat_template=template,
        add_generation_prompt=True,
    )["input_ids"]
    builder = builder_for("qwen3", chat_template=template, tokenizer=tokenizer)
    assert builder.build([question, CONVERSATION[2], result], tools=tools).token_ids == expected


@pytest.mark.parametrize("name", ["Qwen3.5-9B", "Qwen3-VL-8B-Instruct", "gemma-4-E2B-it"])
def test_a_conversation_goes_on_after_a_call_that_was_cut_short(name):
    cut = CALL | {"function": {"name": "weather", "arguments": '{"city": "Osl'}}
    chat = [CONVERSATION[5], {"role": "assistant", "tool_calls": [cut]}, CONVERSATION[3]]
    text = rendered(published_template(name), chat, family="llama")
    assert text.index('{"city": "Osl') < text.index("four")


@pytest.mark.parametrize(
    ("name", "said", "end"),
    [
        ("gemma-4-E2B-it", "Let me see.", "Let me see.<turn|>\n<|turn>model\n"),
        ("gemma-4-E2B-it", None, "<tool_response|>"),
        ("Qwen3.5-9B", "Let me see.", "</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n"),
    ],
)
def test_the_model_is_asked_for_an_answer_after_a_tools_result(name, said, end):
    chat = [CONVERSATION[5], CONVERSATION[2] | {"content": said}, CONVERSATION[3]]
    assert rendered(published_template(name), chat, family="llama").endswith(end)


def test_tools_are_supported_where_the_template_writes_them_and_stay_text():
    builder = builder_for(
        "llama", chat_template="{{ tools | tojson }}" + looped(PARTS), tokenizer=byte_level()
    )
    assert builder.supports_tools and not builder_for("llama").supports_tools
    ids = builder.build("a", tools=[TOOL]).token_ids
    assert byte_level().decode(ids, skip_special_tokens=True) == json.dumps([TOOL]) + "[user]a"


@pytest.mark.parametrize(
    ("template", "words"),
    [("nothing", "leaves out"), ("{{ raise_exception('Closed today') }}", "Closed today")],
)
def test_a_template_that_cannot_say_it_is_an_error(template, words):
    with pytest.raises(InputError, match=words):
        rendered(template, "Hi")


def test_with_no_template_a_string_is_continued_and_messages_are_a_transcript():
    assert rendered(None, "Once upon", family="llama") == "<s>Once upon"
    assert rendered(None, "Hi", random_image(40, 40)) == f"<s>{IMAGE * 16}\nHi"
    with pytest.warns(FastlookWarning, match="no chat template"):
        text = rendered(None, [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}])
    assert text == "<s>System: a\nUser: b\nAssistant:"
