import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from fastlook._prompt.encoding import TextEncoder
from tests.prompt.support import TOKENIZERS, both_kinds, byte_level, sentencepiece, tokenizer_with
from tests.support.checkpoints import published

FRAGMENTS = [
    "<s>",
    "</s>",
    "<|end|>",
    "<|im_end|>",
    "<image>",
    "<tool_call>",
    "[TOOL]",
    "<",
    "s>",
    " ",
    "ab",
    "\n",
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=8).map("".join)


def without_added_tokens(tokenizer):
    plain = Tokenizer(tokenizer.backend_tokenizer.model)
    plain.pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    return plain


@both_kinds
@given(text=texts)
def test_a_templates_text_gets_transformers_ids(make, text):
    tokenizer = make()
    expected = tokenizer.encode(text, add_special_tokens=False)
    assert TextEncoder(tokenizer, ()).encode(text, add_start=False) == expected


@both_kinds
@given(parts=st.lists(texts, max_size=3), trimmed=st.booleans())
def test_users_text_is_tokenized_as_if_there_were_no_control_tokens(make, parts, trimmed):
    tokenizer = make()
    encoder, join = TextEncoder(tokenizer, ()), str.strip if trimmed else str
    ids = encoder.encode("a" + "".join(join(encoder.protect(part)) for part in parts), add_start=False)
    assert ids == without_added_tokens(tokenizer).encode("a" + "".join(map(join, parts))).ids


@pytest.mark.parametrize("make", [*TOKENIZERS, "llava-1.5-7b-hf", "llava-v1.6-mistral-7b-hf"])
def test_ordinary_text_that_ends_like_a_control_token_keeps_the_references_ids(make):
    tokenizer = (
        transformers.AutoTokenizer.from_pretrained(published(make)) if isinstance(make, str) else make()
    )
    encoder, template = TextEncoder(tokenizer, ()), "a <|end|>  <image>\n{} b</s>a<tool_call>"
    assert encoder.protect("ab <") != "ab <"
    assert encoder.encode(template.format(encoder.protect("ab <")), add_start=True) == tokenizer.encode(
        template.format("ab <")
    )


def test_added_words_stay_tokens_and_a_models_own_markup_does_too():
    tokenizer = byte_level()
    encoder = TextEncoder(tokenizer, [tokenizer.convert_tokens_to_ids("</tool_call>")])

    def kept(text, **options):
        return len(encoder.encode(encoder.protect(text, **options), add_start=False)) == 1

    assert kept("zebra") and not kept("<tool_call>") and kept("<tool_call>", from_model=True)
    assert not kept("<|im_end|>", from_model=True) and not kept("</tool_call>", from_model=True)


def test_saved_truncation_and_padding_are_ignored():
    tokenizer = sentencepiece.__wrapped__()
    expected = tokenizer.encode("abc abc abc")
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding(direction="left", length=64)
    assert TextEncoder(tokenizer, ()).encode("abc abc abc", add_start=True) == expected


def test_html_tags_that_a_tokenizer_adds_get_transformers_ids_unless_they_are_special():
    tokenizer = tokenizer_with(plain=["<table>", "<td>", "</td>"], special=["<caption>"])
    encoder, cell = TextEncoder(tokenizer, ()), "<table><td>5</td>"
    assert encoder.encode(encoder.protect(cell), add_start=True) == tokenizer.encode(cell)
    assert all(len(encoder.encode(encoder.protect(tag), add_start=False)) > 1 for tag in ("<caption>", "<s>"))
