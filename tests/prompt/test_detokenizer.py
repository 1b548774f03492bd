from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from fastlook import LoadError
from fastlook._prompt.detokenizer import TextStream, Vocabulary
from tests.prompt.support import both_kinds, byte_level, sentencepiece
from tests.support.checkpoints import published

ALPHABET = "ab \n中文😀é"


def vocabulary(tokenizer):
    return Vocabulary(
        SimpleNamespace(name="test", tokenizer=tokenizer, eos_token_ids=()), len(tokenizer) + 16
    )


def streamed(tokenizer, ids, stop=()):
    """The pieces, and how many tokens were taken."""
    stream, pieces = TextStream(vocabulary(tokenizer), stop), []
    for token in ids:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return [*pieces, stream.finish()], len(pieces)


def encoded(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@both_kinds
@given(data=st.data())
def test_any_ids_give_transformers_text(make, data):
    tokenizer = make()
    runs = st.integers(0, len(tokenizer) + 20).map(lambda token: [token]) | st.text(ALPHABET, max_size=3).map(
        lambda text: encoded(tokenizer, text)
    )
    ids = [token for run in data.draw(st.lists(runs, max_size=20)) for token in run]
    assert "".join(streamed(tokenizer, ids)[0]) == tokenizer.decode(ids, skip_special_tokens=True)


@both_kinds
@given(text=st.text(ALPHABET), stop=st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=3))
def test_text_ends_before_the_first_stop_string_at_the_token_that_completes_it(make, text, stop):
    tokenizer = make()
    ids = encoded(tokenizer, text)
    expected, used = tokenizer.decode(ids), len(ids)
    for count in range(1, len(ids) + 1):
        so_far = tokenizer.decode(ids[:count])
        if found := [so_far.find(each) for each in stop if each in so_far]:
            expected, used = so_far[: min(found)], count
            break
    pieces, taken = streamed(tokenizer, ids, stop)
    assert ("".join(pieces), taken) == (expected, used)


def test_text_is_held_only_while_it_could_be_a_stop_string_or_half_a_character():
    tokenizer = byte_level()
    pieces, _ = streamed(tokenizer, encoded(tokenizer, "xSTx😀ST"), ["STOP"])
    assert pieces == ["x", "", "", "STx", "", "", "", "😀", "", "", "ST"]


def test_nothing_follows_a_stop():
    tokenizer = byte_level()
    stream = TextStream(vocabulary(tokenizer), ["b"])
    assert [stream.push(token) for token in encoded(tokenizer, "abc")] + [stream.finish()] == [
        "a",
        "",
        "",
        "",
    ]


@both_kinds
def test_a_stream_keeps_no_history(make):
    tokenizer = make()
    stream = TextStream(vocabulary(tokenizer), ["aaab"])
    for token in encoded(tokenizer, "😀" + "a" * 2000):
        stream.push(token)
    assert (
        sum(len(value) for value in vars(stream).values() if isinstance(value, str | bytearray | list)) < 10
    )


def test_token_bytes():
    tokenizer = sentencepiece()
    ids = [*tokenizer.convert_tokens_to_ids(["▁ab", "<0xF0>", "中", "</s>"]), len(tokenizer), 10**12]
    assert list(map(vocabulary(tokenizer).token_bytes, ids)) == [
        b" ab",
        b"\xf0",
        "中".encode(),
        b"</s>",
        b"",
        b"",
    ]


def test_llamas_own_tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(published("llava-1.5-7b-hf"))
    ids = tokenizer.encode("  Two spaces , 鑫 and 😀😀\n\nend <image> .")
    for start in range(4):
        for end in range(start, len(ids) + 1):
            expected = tokenizer.decode(ids[start:end], skip_special_tokens=True)
            assert "".join(streamed(tokenizer, ids[start:end])[0]) == expected


def test_another_kind_of_tokenizer_is_refused_by_name():
    backend = Tokenizer(models.WordPiece({"a": 0}))
    backend.decoder = decoders.WordPiece()
    with pytest.raises(LoadError, match="WordPiece"):
        vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
