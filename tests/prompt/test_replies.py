"""How a reply begins and what it keeps: leading spaces, continued messages and special tokens."""

import warnings

import pytest

from fastlook import FastlookWarning, InputError
from fastlook._errors import ContextLengthError
from fastlook._prompt.encoding import TextEncoder
from tests.prompt.support import builder_for, byte_level, loaded_with, scripted, sentencepiece, tokenizer_with
from tests.support.checkpoints import published
from tests.support.tokens import EOS, TEMPLATE, token_id

SPACED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
BEGUN = [{"role": "user", "content": "Three fruits?"}, {"role": "assistant", "content": "1. Apple 2."}]


@pytest.fixture(scope="module")
def model():
    with loaded_with(tokenizer_with(special=["<text>", "</text>"]), SPACED) as loaded:
        yield loaded


def ids(text):
    return tokenizer_with(special=["<text>", "</text>"]).encode(text, add_special_tokens=False)


def text_of(model, written, **options):
    stream = scripted(model, ids(written), **options)
    assert "".join(stream) == stream.answer.text
    return stream.answer.text


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("form", [{"choices": ["the", "at"]}, {"regex": "the|at"}])
def test_a_format_lets_the_model_write_its_word_with_the_space(model, form, raw):
    (the,), (at,) = ids(" the"), ids("at")
    answer = model.generate("Which:", raw=raw, logit_bias={the: 100, at: 50}, **form)
    assert (answer.text, answer.token_ids) == ("the", [the])


def test_only_the_templates_own_space_is_dropped(model):
    assert model.generate("Hi", choices=[" a"]).text == " a"
    answer = model.generate("Hi", json_schema={"const": 1})
    assert (answer.text, answer.token_ids) == ("1", ids(" 1"))
    assert model.generate("Hi\n", raw=True, choices=["a"], logit_bias={ids(" ")[0]: 100}).token_ids == ids(
        "a"
    )


def test_the_lead_comes_from_the_template():
    assert builder_for("llama").answer_lead == ""
    llava = (published("llava-1.5-7b-hf") / "chat_template.jinja").read_text()
    assert builder_for("llava", chat_template=llava).answer_lead == " "


@pytest.mark.parametrize("template", [TEMPLATE, SPACED])
def test_a_continued_message_gets_transformers_ids(template):
    expected = byte_level().apply_chat_template(
        BEGUN, chat_template=template, continue_final_message=True, return_dict=False
    )
    builder = builder_for("llama", chat_template=template)
    assert builder.build(BEGUN, continue_final_message=True).token_ids == expected
    with pytest.raises(InputError, match="ends in an assistant's text"):
        builder.build(BEGUN[:1], continue_final_message=True)


def test_a_continuation_keeps_the_space_that_joins_it():
    tokenizer = sentencepiece()
    reply = tokenizer.convert_tokens_to_ids(["▁a", "b"])
    with loaded_with(tokenizer, SPACED) as model:
        assert "".join(scripted(model, reply, BEGUN, continue_final_message=True)) == " ab"
        assert "".join(scripted(model, reply, BEGUN[:1])) == "ab"


def test_special_tokens_are_kept_on_request_and_their_loss_is_told_once(model):
    written = f"<text>é</text>a{EOS}"
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert text_of(model, written, skip_special_tokens=False) == "<text>é</text>a"
        assert text_of(model, f"a{EOS}b", ignore_eos=True) == "ab" and not told
        assert text_of(model, written) == text_of(model, written) == "éa"
    (warning,) = told
    assert warning.category is FastlookWarning and "<text>" in str(warning.message)


@pytest.mark.parametrize(
    ("stop", "skip", "expected"),
    [
        ("</text>", False, "<text>a"),
        ("</text>", True, "a"),
        ("</text>c", True, "ab"),
        ("</text>d", True, "abc"),
        ("ab", True, ""),
    ],
)
@pytest.mark.filterwarnings("ignore:The model wrote")
def test_stop_strings_match_special_tokens(model, stop, skip, expected):
    assert text_of(model, "<text>a</text>b</text>c</text>", stop=stop, skip_special_tokens=skip) == expected


def test_a_huge_prompt_is_refused_from_its_beginning(monkeypatch):
    builder, lengths = builder_for("llama", context=20_000), []
    encode = builder._encoder._breakable.encode
    monkeypatch.setattr(builder._encoder._breakable, "encode", lambda t: lengths.append(len(t)) or encode(t))
    with pytest.raises(ContextLengthError, match="2,000,000 characters"):
        builder.build("word " * 400_000)
    assert 0 < sum(lengths) < 50_000
    with pytest.raises(ContextLengthError, match="tokens"):
        builder.build("x" * 20_000)


def test_a_long_text_is_protected_across_its_slices():
    encoder = TextEncoder(byte_level(), ())
    text = ("x" + EOS) * 4000
    tokens = encoder.encode(encoder.protect(text), add_start=False)
    assert token_id(EOS) not in tokens and byte_level().decode(tokens) == text
