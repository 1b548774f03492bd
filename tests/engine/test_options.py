"""Each option does what it says, or is refused by name."""

import json
import math
import re
import shutil
from collections import Counter
from typing import Literal

import numpy as np
import pydantic
import pytest
import torch
import transformers

import fastlook
from fastlook import InputError
from fastlook._engine.options import Options
from fastlook._runtime.sampling import Penalties
from tests.engine.harness import answer_of, load, together, tokenizer, tokens_of
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import reference_inputs, reference_logits, reference_model
from tests.support.tokens import EOS, VOCAB_SIZE, token_id

PROMPT = "The quick brown fox jumps over the lazy dog."


@pytest.fixture
def model(runs_ahead):
    with load("llama", runs_ahead=runs_ahead) as loaded:
        yield loaded


def logits_behind(tokens):
    return reference_logits(tiny_checkpoint("llama"), PROMPT, forced=tokens)


def test_repetition_penalty_is_transformers(model):
    folder = tiny_checkpoint("llama")
    inputs = reference_inputs(folder, PROMPT)
    answers = []
    for penalty in (1.0, 1.7, 0.7):
        output = reference_model(folder).generate(**inputs, max_new_tokens=24, repetition_penalty=penalty)
        answers.append(model.generate(PROMPT, max_tokens=24, repetition_penalty=penalty).token_ids)
        assert answers[-1] == output[0, inputs["input_ids"].shape[1] :].tolist()
    assert answers[1] != answers[0] != answers[2]


PENALIZED = [
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.4},
    {},
    {"logit_bias": {7: 4.0, "8": 3.5, 0: -100}},
    {"presence_penalty": -2, "frequency_penalty": 0.7, "repetition_penalty": 1.2, "logit_bias": {7: 4.0}},
]


def assert_penalties_are_as_defined(model):
    requests = [{"prompt": PROMPT, "max_tokens": 90, "ignore_eos": True, **each} for each in PENALIZED]
    answers = tokens_of(together(model, requests))
    prompt = reference_inputs(tiny_checkpoint("llama"), PROMPT)["input_ids"][0].tolist()
    for options, tokens in zip(PENALIZED, answers, strict=True):
        for place, row in enumerate(logits_behind(tokens).numpy().copy()):
            seen, penalty = list({*prompt, *tokens[:place]}), options.get("repetition_penalty", 1)
            row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
            for token, count in Counter(tokens[:place]).items():
                row[token] -= options.get("presence_penalty", 0) + count * options.get("frequency_penalty", 0)
            for token, bias in options.get("logit_bias", {}).items():
                row[int(token)] += bias
            assert tokens[place] == row.argmax()
    assert len(set(map(tuple, answers))) == len(PENALIZED)


def test_penalties_and_biases_in_one_batch(model):
    assert_penalties_are_as_defined(model)


def test_a_penalty_that_comes_one_token_late_is_caught(model, monkeypatch):
    real = Penalties.record

    def late(penalties, token):
        before, penalties.before = getattr(penalties, "before", None), token
        if before is not None:
            real(penalties, before)

    monkeypatch.setattr(Penalties, "record", late)
    with pytest.raises(AssertionError):
        assert_penalties_are_as_defined(model)


def test_logprobs_are_the_models_own_whatever_the_settings(model):
    common = {"prompt": PROMPT, "max_tokens": 10, "temperature": 1.5, "seed": 1}
    counts = [0, 20, 3]
    changes = [{}, {"repetition_penalty": 2, "top_k": 5}, {"regex": "[0-9]{30}"}]
    requests = [common | change | {"logprobs": n} for n, change in zip(counts, changes, strict=True)]
    plain, *answers = together(model, [common, *requests])
    assert plain.logprobs is None and plain.token_ids == answers[0].token_ids
    for count, answer in zip(counts, answers, strict=True):
        expected = logits_behind(answer.token_ids).log_softmax(-1)
        assert [entry.token_id for entry in answer.logprobs] == answer.token_ids
        for entry, row in zip(answer.logprobs, expected, strict=True):
            assert [top.token_id for top in entry.top] == row.topk(count).indices.tolist()
            for each in (entry, *entry.top):
                assert each.logprob == pytest.approx(row[each.token_id].item(), abs=1e-3)


def test_pieces_carry_every_tokens_logprob_once(model):
    stream = model.stream(PROMPT, choices=["a猫b."], stop="b.", logprobs=1)
    pieces = list(stream)
    assert [(piece, len(piece.logprobs)) for piece in pieces] == [("a", 1), ("猫", 3), ("", 2)]
    assert [entry for piece in pieces for entry in piece.logprobs] == stream.answer.logprobs
    assert bytes(byte for entry in stream.answer.logprobs for byte in entry.utf8).decode() == "a猫b."


def test_draws_follow_transformers_distribution(model):
    settings = {"temperature": 0.8, "top_k": 12, "top_p": 0.9, "min_p": 0.15}
    scores = logits_behind([0])
    for warper in (
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.15),
    ):
        scores = warper(None, scores)
    expected = 300 * scores[0].softmax(-1)
    answers = model.generate_many(
        {"prompt": PROMPT, "max_tokens": 1, "seed": n, **settings} for n in range(300)
    )
    counts = torch.tensor(tokens_of(answers)).flatten().bincount(minlength=VOCAB_SIZE)
    assert (counts > 0).equal(expected > 0) and (expected > 0).sum() > 2
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


def test_only_a_seed_repeats_an_answer(model):
    seeds = [5, 5, 6, -(2**63), 2**64 - 1, None, None]
    common = {"prompt": PROMPT, "max_tokens": 16, "temperature": 5, "ignore_eos": True}
    answers = tokens_of(together(model, [common | {"seed": seed} for seed in seeds]))
    assert answers[0] == answers[1] and len(set(map(tuple, answers))) == 6
    assert all(len(set(tokens)) > 10 for tokens in answers)  # each place has its own noise


def test_defaults_come_from_the_checkpoint(model, tmp_path):
    def tokens(model, **options):
        return model.generate(PROMPT, max_tokens=16, seed=1, **options).token_ids

    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "sampling")
    stated = {"temperature": 1.7, "top_p": 0.9, "repetition_penalty": 1.4}
    (folder / "generation_config.json").write_text(json.dumps(stated | {"do_sample": True}))
    with fastlook.load(folder, device="cpu", dtype="float32") as sampling:
        assert tokens(sampling) == tokens(model, **stated, top_k=50) != tokens(model)
        assert tokens(sampling, **dict.fromkeys(stated)) == tokens(sampling)
        assert tokens(sampling, temperature=0, repetition_penalty=1) == tokens(model)
    assert tokens(model, top_k=50) == tokens(model, top_k=50, temperature=1) != tokens(model)


class Sign(pydantic.BaseModel, extra="forbid"):
    text: str = pydantic.Field(max_length=6)
    kind: Literal["warning", "止まれ"]
    corners: list[bool] = pydantic.Field(max_length=3)


def test_formats_hold_in_one_batch(model):
    spaces = dict.fromkeys(tokenizer().encode(" \n\t", add_special_tokens=False), 30)
    formats = [
        ({"json_schema": Sign}, Sign.model_validate_json),
        ({"json_schema": Sign.model_json_schema(), "logit_bias": spaces}, Sign.model_validate_json),
        ({"regex": r"[0-9]{3}-[a-f]{2}", "ignore_eos": True}, re.compile(r"[0-9]{3}-[a-f]{2}").fullmatch),
        ({"regex": "a+", "logit_bias": {token_id(EOS): 100}, "ignore_eos": True}, "a".__eq__),
        ({"choices": ["yes", "yes, twice", "不"]}, {"yes", "yes, twice", "不"}.__contains__),
        ({"regex": ""}, "".__eq__),
    ] * 2
    common = {"prompt": PROMPT, "temperature": 1, "max_tokens": 200}
    requests = [common | options | {"seed": seed} for seed, (options, _) in enumerate(formats)]
    free, *answers = together(model, [{"prompt": PROMPT, "max_tokens": 20}, *requests])
    for answer, (_, is_valid) in zip(answers, formats, strict=True):
        assert answer.finish_reason == "stop" and is_valid(answer.text), answer.text
    assert free.token_ids == logits_behind(free.token_ids).argmax(-1).tolist()


def test_a_format_picks_the_likeliest_allowed_token_and_can_be_cut_short(model):
    answer = answer_of(model.stream(PROMPT, regex="[0-9]{20}", max_tokens=8))
    digits = torch.tensor(tokenizer().convert_tokens_to_ids(list("0123456789")))
    assert answer.token_ids == digits[logits_behind(answer.token_ids)[:, digits].argmax(-1)].tolist()
    assert (len(answer.text), answer.finish_reason) == (8, "length")


NOT_NUMBERS = [math.nan, math.inf, -math.inf, "1", True, [1], 1j, -(10**5000)]
REFUSED = {
    "max_tokens": [*NOT_NUMBERS, 0, -1, 1.5],
    "min_tokens": [*NOT_NUMBERS, -1, 2],
    "no_repeat_ngram_size": [*NOT_NUMBERS, -1, 257],
    "stop_on_repeat": [1, "no"],
    "temperature": [*NOT_NUMBERS, -0.1, 101],
    "top_k": [*NOT_NUMBERS, -1, 0.5],
    "top_p": [*NOT_NUMBERS, -0.1, 1.1],
    "min_p": [*NOT_NUMBERS, -0.1, 1.1],
    "repetition_penalty": [*NOT_NUMBERS, 0, -1],
    "presence_penalty": [*NOT_NUMBERS, -2.1, 2.1],
    "frequency_penalty": [*NOT_NUMBERS, -2.1, 2.1],
    "logit_bias": [[1], {-1: 1}, {VOCAB_SIZE: 1}, {"cat": 1}, {1: math.nan}, {1: 101}, {1: None}],
    "seed": [*NOT_NUMBERS, 2**64, 0.5],
    "stop": ["", [""], [1], 1, b"a", ["a" * 10**6, None], ["a"] * 257],
    "logprobs": [*NOT_NUMBERS, -1, 21],
    "ignore_eos": [1, "no"],
    "max_image_tokens": [*NOT_NUMBERS, 0],
    "raw": [0, "no"],
    "skip_special_tokens": [0, "no"],
    "continue_final_message": [1, True],
    "thinking": [1, "no", True],
    "max_thinking_tokens": [*NOT_NUMBERS, -1],
    "template_options": ["a", {1: 2}, {"a": {1}}, {"tokenize": True}, {"enable_thinking": "no"}],
    "tools": ["search", [1]],
    "json_schema": ["{}", {"type": "nothing"}],
    "regex": [1, "("],
    "choices": [[], "yes", [1]],
    "labels": [[], "yes", [1], [""]],
    "adapter": [1, "none", ["a"]],
    "prompt_logprobs": [*NOT_NUMBERS, -1, 21],
    "videos": [[None]],
    **{name: ["1", 0] for name in ("fps", "max_frames", "max_video_tokens")},
}


def test_every_option_is_refused_by_name():
    assert REFUSED.keys() == Options.__annotations__.keys()
    with load("llama") as model:
        for name, values in REFUSED.items():
            for value in values:
                with pytest.raises(InputError, match=name) as refusal:
                    model.generate(PROMPT, **{"max_tokens": 1, name: value})
                assert refusal.value.param == name and len(str(refusal.value)) < 500
        with pytest.raises(InputError, match="Did you mean max_tokens"):
            model.generate(PROMPT, max_new_tokens=5)
        assert model.stats().prompt_tokens == 0


def test_numpy_numbers_and_the_ends_of_each_range_are_taken(model):
    greedy = model.generate(PROMPT, max_tokens=np.int64(4), temperature=np.float32(0)).token_ids
    for options in ({"top_p": 0}, {"min_p": 1}, {"top_k": 1}, {"temperature": 1e-40, "top_k": 10**30}):
        assert model.generate(PROMPT, max_tokens=4, **options).token_ids == greedy
