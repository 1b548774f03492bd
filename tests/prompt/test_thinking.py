"""Thoughts and answers, from tiny models that are made to write a chosen reply."""

import functools
import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest

import fastlook
from fastlook import FastlookWarning, InputError
from tests.prompt.support import builder_for, loaded_with, scripted, tokenizer_with
from tests.support.checkpoints import published, tiny_checkpoint
from tests.support.command import run
from tests.support.tokens import EOS, TEMPLATE, VOCAB_SIZE, token_id

pytestmark = pytest.mark.filterwarnings("ignore:The model wrote the special token")
OPENS = TEMPLATE + (
    "{% if add_generation_prompt %}<think>\n"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
ASKS = "{% if enable_thinking %}Think.{% endif %}{{ mood }}" + TEMPLATE
TAGS = {"plain": ("<think>", "</think>")}
CHANNELS = {"special": ("<|channel>", "<channel|>")}
# The template, the added tokens, the model type, and what the model writes before and after its thoughts.
KINDS = {
    "opened": (OPENS, TAGS, "llama", "", "\n</think>\n\n"),
    "tags": (ASKS, TAGS, "llama", "<think>\n", "\n</think>\n\n"),
    "spelled": (ASKS, {}, "llama", "<think>\n", "\n</think>\n\n"),
    "channel": (ASKS, CHANNELS, "gemma4", "<|channel>thought\n", "\n<channel|>"),
    "qwen3_5": (OPENS, TAGS, "qwen3_5", "", "\n</think>\n\n"),
    "calling": ("{{ tools }}" + OPENS, TAGS, "qwen3_5", "", "\n</think>\n\n"),
}
every_kind = pytest.mark.parametrize("kind", ["opened", "tags", "spelled", "channel"])


@pytest.fixture(scope="module")
def thinker():
    models = []

    @functools.cache
    def make(kind, **options):
        template, tokens, model_type, before, after = KINDS[kind]
        tokenizer = tokenizer_with(**tokens)
        models.append(loaded_with(tokenizer, template, model_type, **options))

        def ids(text):
            return tokenizer.encode(text, add_special_tokens=False)

        return SimpleNamespace(
            model=models[-1],
            ids=ids,
            before=before,
            after=after,
            close=ids(after.strip()),
            decode=tokenizer.decode,
        )

    yield make
    for model in models:
        model.close()


def read(stream):
    pieces = list(stream)
    answer = stream.answer
    assert sorted(pieces, key=lambda piece: not piece.is_reasoning) == pieces
    assert "".join(piece for piece in pieces if piece.is_reasoning) == (answer.reasoning or "")
    assert "".join(piece for piece in pieces if not piece.is_reasoning) == answer.text
    return answer


@every_kind
def test_thoughts_and_answer_come_apart(thinker, kind):
    it = thinker(kind)
    reply = it.ids(f"{it.before}Hm. 1 < 2,\n\nso é{it.after}  It is 2. Done{EOS}")
    answer = read(scripted(it.model, reply, thinking=True, stop=" Done", logprobs=0))
    assert (answer.reasoning, answer.text) == ("Hm. 1 < 2,\n\nso é", "  It is 2.")
    assert [token.token_id for token in answer.logprobs] == answer.token_ids == reply[:-1]


@every_kind
def test_stop_strings_are_for_the_answer_and_cut_thoughts_stay_thoughts(thinker, kind):
    it = thinker(kind)
    reply = it.ids(f"{it.before}a.b{it.after}c.d")
    answer = read(scripted(it.model, reply, thinking=True, stop="."))
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("a.b", "c", "stop")
    answer = read(scripted(it.model, it.ids(f"{it.before}a <"), thinking=True))
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("a <", "", "length")


@pytest.mark.parametrize("kind", ["tags", "spelled", "channel"])
@pytest.mark.parametrize("text", [" \n<thing> is it", "<th", " "])
def test_a_model_may_answer_without_thinking(thinker, kind, text):
    it = thinker(kind)
    answer = read(scripted(it.model, it.ids(text), thinking=True))
    assert (answer.reasoning, answer.text) == (None, text)


def test_calls_in_thoughts_count_only_where_they_end_the_whole_reply(thinker):
    it, calls = thinker("calling"), "<tool_call>a</tool_call>\n<tool_call>b</tool_call>"

    def answer(written, end=EOS, tools=({"name": "a"},)):
        return read(scripted(it.model, it.ids(written + end), tools=tools)).text

    assert answer(f"Like <tool_call>c</tool_call>? No.\n{calls}\n") == calls
    assert answer(f"{calls}{it.after}Sunny.") == "Sunny."
    assert answer(f"{calls} Or not.") == answer(calls, end="") == answer(calls, tools=None) == ""


def test_a_marker_that_is_only_quoted_closes_nothing(thinker):
    it = thinker("opened")
    answer = read(scripted(it.model, it.ids("a</thi") + it.ids("nk>b</think>c"), thinking=True))
    assert (answer.reasoning, answer.text) == ("a</think>b", "c")


def test_released_families_split_only_when_asked_and_new_ones_by_default(thinker):
    def parts(kind, **options):
        it = thinker(kind)
        answer = read(scripted(it.model, it.ids(f"{it.before}a{it.after}b"), **options))
        return answer.reasoning, answer.text

    assert parts("opened") == parts("qwen3_5", raw=True) == (None, "a\n</think>\n\nb")
    assert parts("qwen3_5") == parts("channel") == ("a", "b")
    assert parts("opened", template_options={"enable_thinking": True}) == ("a", "b")
    assert parts("opened", prompt="<think>So", raw=True, thinking=True) == ("a", "b")


def test_thoughts_can_be_prefilled(thinker):
    it = thinker("tags")
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think>\nFirst,"}]
    options = {"prompt": chat, "continue_final_message": True, "thinking": True}
    answer = read(scripted(it.model, it.ids(f"a{it.after}b"), **options))
    assert (answer.reasoning, answer.text) == ("a", "b")


@pytest.mark.parametrize("limit", [0, 1, 7])
def test_a_limit_closes_the_thoughts_and_the_answer_follows(thinker, limit):
    it = thinker("opened")
    options = {"logit_bias": {it.close[0]: -100}, "ignore_eos": True, "max_tokens": 12, "thinking": True}
    free = it.model.generate("Hi", **options)
    answer = read(it.model.stream("Hi", max_thinking_tokens=limit, **options))
    assert answer.token_ids[: limit + 1] == free.token_ids[:limit] + it.close
    assert free.text == "" != answer.text and len(answer.token_ids) == 12


@every_kind
@pytest.mark.parametrize("draft", [{}, {"draft": "ngram"}], ids=["plain", "drafted"])
def test_a_format_binds_only_the_answer(thinker, kind, draft):
    it = thinker(kind, **draft)
    z, opening = it.ids("z")[0], it.ids(it.before or "z")[0]
    bias = {token_id(EOS): 100, z: 80} | ({opening: 40} if it.before else {})
    options = {"thinking": True, "max_thinking_tokens": 9, "logit_bias": bias}
    for form, is_valid in [
        ({"regex": "\n[0-9]{3}"}, re.compile("\n[0-9]{3}").fullmatch),
        ({"choices": ["yes", "no"]}, {"yes", "no"}.__contains__),
        ({"json_schema": {"enum": [[1], [2]]}}, lambda text: json.loads(text) in ([1], [2])),
    ]:
        answer = read(it.model.stream("Hi", **options, **form))
        assert (answer.reasoning, answer.finish_reason) == ("z" * 9, "stop") and is_valid(answer.text)


def test_a_format_leaves_no_room_for_thoughts_that_are_off(thinker):
    it = thinker("channel")
    answer = it.model.generate("Hi", choices=["a"], logit_bias={it.ids("<|channel>")[0]: 100})
    assert (answer.reasoning, answer.text) == (None, "a")


def grammar_of(model, **options):
    """The constraint that the engine is handed for a request."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model._worker, "submit", (requests := []).append)
        patch.setattr(model._worker, "cancel", lambda request: None)
        model.stream("Hi", **options).close()
    return requests[0].sequence.grammar


def test_thinking_alone_constrains_nothing(thinker):
    model = thinker("qwen3_5").model
    assert grammar_of(model) is grammar_of(model, thinking=False, max_thinking_tokens=3) is None


@every_kind
def test_drafts_are_judged_as_the_masks_would_judge_them(thinker, kind):
    it, rng = thinker(kind), random.Random(0)
    pool = [token for text in (it.before, it.after, "\n\n", f"12{EOS}") for token in it.ids(text)]

    def allowed(grammar):
        row = np.zeros(VOCAB_SIZE // 32, np.int32)
        grammar.fill_mask(row)
        return set(np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist())

    for _ in range(30):
        grammar = grammar_of(it.model, thinking=True, max_thinking_tokens=3, regex="[12]{40}")
        first, draft = allowed(grammar), []
        for _ in range(rng.randrange(30)):
            draft.append(rng.choice(sorted(allowed(grammar.after(draft)) & set(pool))))
        last = rng.choice(pool)
        assert grammar.allowed_prefix([*draft, last]) == len(draft) + (last in allowed(grammar.after(draft)))
        assert allowed(grammar) == first


def prompt_text(template, tokens, prompt="Hi", **options):
    tokenizer = tokenizer_with(**tokens)
    builder = builder_for("llama", tokenizer=tokenizer, chat_template=template)
    return tokenizer.decode(builder.build(prompt, **options).token_ids)


@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.5-9B", "Qwen3.6-35B-A3B", "gemma-4-E2B-it"])
def test_published_templates_think_as_in_transformers(name, thinking):
    template = (published(name) / "chat_template.jinja").read_text()
    _, tokens, model_type, before, after = KINDS["channel" if "gemma" in name else "qwen3_5"]
    tokenizer, switch = tokenizer_with(**tokens), {} if thinking is None else {"enable_thinking": thinking}
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello", "reasoning_content": "Greet."},
        {"role": "user", "content": "Well?"},
    ]
    expected = tokenizer.apply_chat_template(
        chat, chat_template=template, add_generation_prompt=True, return_dict=False, **switch
    )
    thinks = name in ("Qwen3.5-9B", "Qwen3.6-35B-A3B") if thinking is None else thinking
    reply = tokenizer.encode(f"{before}a{after}b" if thinks else "b", add_special_tokens=False)
    with loaded_with(tokenizer, template, model_type) as model:
        assert model._prompts.build(chat, template_options=switch).token_ids == expected
        answer = read(scripted(model, reply, prompt=chat, thinking=thinking))
    assert (answer.reasoning, answer.text) == ("a" if thinks else None, "b")
    assert answer.prompt_tokens == len(expected)


def test_thinking_is_turned_off_in_a_template_with_no_switch():
    text = prompt_text(TEMPLATE + "<think>{{ '\\n' }}", TAGS, template_options={"enable_thinking": False})
    assert text.endswith("assistant\n<think>\n\n</think>\n\n")


def test_template_options_reach_the_template_as_text():
    builder = builder_for("llama", chat_template=ASKS)
    assert builder.build("Hi", template_options={"mood": EOS}).token_ids.count(token_id(EOS)) == 1
    assert prompt_text(ASKS, {}, template_options={"mood": "Calm."}).startswith("Calm.")
    with pytest.warns(FastlookWarning, match="does not read 'moody'"):
        builder.build("Hi", template_options={"moody": 1})


def test_settings_that_cannot_be_honoured_are_named(thinker):
    model = thinker("tags").model
    with pytest.raises(InputError, match="disagree"):
        model.generate("Hi", thinking=True, template_options={"enable_thinking": False})
    with pytest.raises(InputError, match="raw=True"):
        model.generate("Hi", raw=True, template_options={"mood": 1})
    with loaded_with(tokenizer_with(**TAGS), TEMPLATE) as unswitched, pytest.warns(match="cannot turn"):
        unswitched.generate("Hi", thinking=True, max_tokens=1)


def test_ask_prints_thoughts_to_stderr(thinker, monkeypatch):
    it = thinker("opened")
    monkeypatch.setattr(fastlook, "load", lambda **_: it.model)
    monkeypatch.setattr(it.model, "close", lambda: None)
    common = ["ask", "Hi", "--model", tiny_checkpoint("llama"), "--logit-bias", f"{it.ids('z')[0]}=100"]
    result = run(*common, "--thinking", "--max-thinking-tokens", 3, "--max-tokens", 6)
    assert (result.status, result.err, result.out) == (0, "zzz\n\n", "zz\n")
    assert run(*common, "--no-thinking", "--max-tokens", 2).out == "zz\n"
    assert "still thinking" in run(*common, "--thinking", "--max-tokens", 2).err
