"""The options against loops and early ends, alone and with drafts and formats."""

import json
import re

import pytest

import fastlook
from fastlook._engine.cycles import CycleDetector, without_cycle
from fastlook._runtime.sampling import Bans, Sampling
from tests.engine.harness import load, tokenizer
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import reference_inputs, reference_model
from tests.support.tokens import EOS, token_id

PROMPT = "The quick brown fox jumps over the quick dog."
HTML_ROW = "<tr>" + "<td></td>" * 6 + "</tr>"
PAGES = {
    "like rows": "".join(f"| {n} | Widget | 1 | 9.99 |\n" for n in range(400)),
    "equal rows": "| Widget | 1 | 9.99 | none |\n" * 100,
    "a blank form": f"<table>{HTML_ROW * 60}</table>",
    "doctags": "<otsl>" + ("<ecel>" * 8 + "<nl>") * 80 + "</otsl>",
    "csv": "yes,no,yes\n" * 100,
    "json": json.dumps([{"name": "none", "count": 0}] * 60),
    "dots": "Chapter one " + ". " * 200 + "7\n",
    "contents": "".join(f"Part {n} {'.' * 150} {3 * n}\n" for n in range(40)),
    "a refrain": "Row, row, row your boat, gently down the stream.\n" * 8,
}
LOOPS = {
    "a sentence": ("The total is due in thirty days. ", 58),
    "a word": ("the ", 300),
    "an element": ("<text><loc_1><loc_2>Terms and conditions apply</text>\n", 30),
    "a long paragraph": (" ".join(f"w{n}" for n in range(300)) + "\n", 5),
    "rows": (HTML_ROW, 200),
    "dots": (".", 600),
}


def falls_into_cycle(text):
    words = re.findall(r" ?\w+| ?\S|\s", text)
    vocabulary = list(dict.fromkeys(words))
    detector = CycleDetector(lambda ids: "".join(vocabulary[at] for at in ids))
    return any(detector.push(vocabulary.index(word)) for word in words)


@pytest.mark.parametrize("page", PAGES)
def test_a_repetitive_page_is_no_cycle(page):
    assert not falls_into_cycle(PAGES[page])


@pytest.mark.parametrize("loop", LOOPS)
def test_a_cycle_is_found_and_can_be_cut_off(loop):
    unit, times = LOOPS[loop]
    assert falls_into_cycle("Invoice 7:" + unit * times)
    assert without_cycle("Invoice 7:" + unit * times) == "Invoice 7:" + unit


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_draft_bans_what_its_tokens_would(size):
    tokens = [1, 2, 1, 2, 3, 1, 2, 1, 2, 3, 1, 1, 1]
    for end in range(len(tokens) + 1):
        grams = [tokens[at : at + size] for at in range(end - size + 1)]
        wanted = {gram[-1] for gram in grams if gram[:-1] == tokens[end - size + 1 : end]}
        for known in range(end + 1):
            assert (
                Bans(Sampling(no_repeat_ngram_size=size), tokens[:known]).after(tokens[known:end]) == wanted
            )


@pytest.fixture(scope="module", params=[None, "int4"])
def model(request):
    with load("llama", runs_ahead=True, draft=request.param) as loaded:
        yield loaded


@pytest.mark.parametrize("size", [1, 2])
def test_no_repeat_ngram_size_is_transformers(model, size):
    folder, bias = tiny_checkpoint("llama"), {70: 6.0, 71: 6.0, 72: 6.0}
    inputs = reference_inputs(folder, PROMPT)
    output = reference_model(folder).generate(
        **inputs,
        max_new_tokens=30,
        no_repeat_ngram_size=size,
        sequence_bias=[[[t], x] for t, x in bias.items()],
    )
    answer = model.generate(PROMPT, max_tokens=30, no_repeat_ngram_size=size, logit_bias=bias)
    assert answer.token_ids == output[0, inputs["input_ids"].shape[1] :].tolist()
    assert answer.token_ids != model.generate(PROMPT, max_tokens=30, logit_bias=bias).token_ids


def test_min_tokens_holds_back_end_tokens_and_stop_strings(model):
    ending = model.generate(PROMPT, min_tokens=7, logit_bias={token_id(EOS): 100})
    assert (len(ending.token_ids), ending.token_ids.index(token_id(EOS)), ending.finish_reason) == (
        8,
        7,
        "stop",
    )
    assert (
        model.generate(
            PROMPT, min_tokens=5, stop="a", logit_bias={tokenizer().convert_tokens_to_ids("a"): 100}
        ).text
        == "aaaaa"
    )
    with pytest.raises(fastlook.InputError, match="above max_tokens"):
        model.generate(PROMPT, min_tokens=5, max_tokens=4)


def test_a_format_overrules_bans_only_where_it_must(model):
    eager = {"logit_bias": {token_id(EOS): 100}, "raw": True}
    assert model.generate(PROMPT, regex="7{5}", no_repeat_ngram_size=2, min_tokens=20).text == "77777"
    assert (
        len(set(model.generate(PROMPT, regex="[0-9]+", no_repeat_ngram_size=1, min_tokens=6, **eager).text))
        == 6
    )


def test_stop_on_repeat_ends_a_loop(model):
    answer = model.generate(PROMPT, regex="(ab){400}", stop_on_repeat=True)
    assert answer.finish_reason == "repetition"
    assert 256 <= len(answer.token_ids) < 300
