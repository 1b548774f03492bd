"""A draft may change how long an answer takes, and nothing else."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch

import fastlook
from fastlook._engine import builder, drafters
from fastlook._engine.drafters import Drafter
from fastlook._ops.reference import Ops
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image
from tests.support.tracing import trace_logits

EXACT = {"device": "cpu", "dtype": "float32", "context": 512}
LONG = {"max_tokens": 40, "ignore_eos": True}
REQUESTS = [
    {"prompt": "Say abcabcabc", "images": [random_image(150, 90)], **LONG},
    {"prompt": "Two", "images": [random_image(60, 60), random_image(40, 90)], "seed": 1, "top_k": 4, **LONG},
    {"prompt": "abababab", "repetition_penalty": 1.3, "presence_penalty": 1, "logprobs": 2, **LONG},
    {"prompt": "Counts", "frequency_penalty": 0.5, **LONG},
    {"prompt": "1,2,1,2,1,2", "regex": "([12],){12}!"},
    {"prompt": "xyxyxyx", "logit_bias": {90: 8, 91: 8}, "stop": "{|{", "max_tokens": 30},
    {"prompt": "Short", "max_tokens": 2},
]


def essence(answers):
    return [(a.token_ids, a.text, a.finish_reason, [p.token_id for p in a.logprobs or ()]) for a in answers]


@cache
def undrafted(family):
    with fastlook.load(tiny_checkpoint(family), **EXACT) as model:
        return model.generate_many(REQUESTS)


class Scripted(Drafter):
    def __init__(self, guess_one, runs_ahead=False):
        self.guess_one, self.runs_ahead, self.asked = guess_one, runs_ahead, 0

    def propose(self, counts):
        self.asked += len(counts)
        return {sequence: self.guess_one(sequence, count) for sequence, count in counts.items()}

    def forget(self, sequence):
        pass


def drafted(family, draft, speculate=None, **options):
    return fastlook.load(tiny_checkpoint(family), draft=draft, speculate=speculate, **EXACT | options)


def as_on_a_gpu(model, wanted=True):
    if wanted:
        model._runner.runs_ahead, model._runner.ops.short_run = True, 16


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(
    ("family", "draft"),
    [("llava_next", name) for name in ("ngram", "int4", "llava_next", "smolvlm", "llama")]
    + [("qwen3_vl", "qwen3_vl")],
)
def test_answers_do_not_depend_on_the_draft(family, draft, runs_ahead):
    with drafted(family, draft if draft in ("ngram", "int4") else tiny_checkpoint(draft)) as model:
        as_on_a_gpu(model, runs_ahead)
        alone = [model.generate(**request) for request in REQUESTS]
        assert essence(alone) == essence(undrafted(family))
        assert essence(model.generate_many(REQUESTS)) == essence(undrafted(family))
        assert model.stats().cache_tokens_in_use == 0
    assert any(answer.acceptance_rate is not None for answer in alone)
    if draft == family:  # a model agrees with itself, sampling included
        assert [answer.acceptance_rate for answer in alone[:2]] == [1, 1]


@pytest.mark.parametrize("wrong_every", [3, 7, 1000])
@pytest.mark.parametrize("ahead", [False, True])
def test_right_guesses_are_kept_with_penalties_and_grammars(wrong_every, ahead):
    expected = undrafted("llava_next")
    by_length = {answer.prompt_tokens: answer.token_ids for answer in expected}
    assert len(by_length) == len(REQUESTS)

    def guess(sequence, count):
        places = range(
            sequence.generated, min(sequence.generated + count, len(by_length[sequence.prompt_length]))
        )
        return [by_length[sequence.prompt_length][at] ^ (at % wrong_every == 0) for at in places]

    with drafted("llava_next", Scripted(guess, ahead), context=256) as model:
        as_on_a_gpu(model, ahead)
        model._runner.cache.most_pages = lambda group: 0  # so that requests compete for pages
        model._runner.plan = replace(model._runner.plan, max_pages=model._runner.plan.first_pages)
        answers = model.generate_many(REQUESTS)
        assert model.stats().cache_tokens == 256
    assert essence(answers) == essence(expected)
    assert all(answer.acceptance_rate > 0 for answer in answers[:5])
    assert (answers[0].acceptance_rate == 1) == (wrong_every == 1000)
    assert [p.logprob for p in answers[2].logprobs] == pytest.approx(
        [p.logprob for p in expected[2].logprobs], abs=1e-4
    )


@pytest.mark.parametrize("wrong_every", [2, 3, 7, 1000])
def test_drafts_follow_a_step_that_is_still_in_flight(wrong_every):
    request, expected, in_flight = REQUESTS[0], undrafted("qwen3_vl")[0].token_ids, []

    def guess(sequence, count):
        in_flight.append(len(sequence.in_flight))
        return [token ^ (at % wrong_every == 1) for at, token in enumerate(expected)][sequence.generated :][
            :count
        ]

    with drafted("qwen3_vl", Scripted(guess, runs_ahead=True)) as model:
        as_on_a_gpu(model)
        answer = model.generate(**request)
        assert model.generate(**request).token_ids == expected  # now from the pages that it left
    assert answer.token_ids == expected
    assert answer.acceptance_rate > 0
    assert in_flight.count(1) >= len(in_flight) - 2 > 0


def test_ngrams_continue_a_loop():
    with drafted("llama", "ngram") as model:
        answer = model.generate("Go", regex="(abcde){12}", logit_bias=dict.fromkeys(range(256, 320), -100))
    assert (answer.text, answer.acceptance_rate) == ("abcde" * 12, 1)


@pytest.mark.parametrize("ahead", [False, True])
def test_drafting_that_never_pays_backs_off(ahead):
    drafter = Scripted(lambda sequence, count: [319] * count, ahead)
    with drafted("llama", drafter) as model:
        as_on_a_gpu(model, ahead)
        answer = model.generate("Go", max_tokens=256, ignore_eos=True, logit_bias={319: -100})
    assert answer.acceptance_rate == 0
    assert 4 <= drafter.asked <= (10, 20)[ahead]  # one more step is launched before a miss is seen


def test_a_draft_model_that_is_out_of_context_is_left_alone(monkeypatch):
    translate, calls = drafters.translate, []
    monkeypatch.setattr(drafters, "translate", lambda *given: calls.append(1) or translate(*given))
    monkeypatch.setattr(builder, "_DRAFT_CONTEXT", 16)
    with drafted("llama", tiny_checkpoint("llama"), context=None) as model:
        answer = model.generate("Go on", max_tokens=100, ignore_eos=True)
    assert answer.acceptance_rate is None
    assert 0 < len(calls) <= 8


def test_a_draft_takes_no_room_for_graphs_of_its_tower(monkeypatch):
    monkeypatch.setattr(Ops, "replays", True)
    with drafted("llava_next", "int4", max_memory="400MiB") as model:
        assert not model._worker.engine.speculator.drafter.engine.runner.plan.graphs_tower


def test_the_draft_shares_max_memory():
    with fastlook.load(tiny_checkpoint("llama"), **EXACT, max_memory="20MiB") as alone:
        whole = alone._runner.plan.first_bytes
    with drafted("llama", tiny_checkpoint("llama"), max_memory="20MiB") as model:
        share = model._worker.engine.speculator.drafter.engine.runner.plan.first_bytes
        assert whole + share > 20 * 2**20 >= model._runner.plan.first_bytes + share


def distribution_is_kept(model, first, guessed, chances):
    """Pearson's test of the second token, over seeds, at a level of about 1e-4."""
    requests = [
        {"prompt": "Go", "max_tokens": 3, "top_k": 4, "seed": seed, "ignore_eos": True} for seed in range(600)
    ]
    answers = [a for start in range(0, 600, 8) for a in model.generate_many(requests[start : start + 8])]
    kept = [answer for answer in answers if answer.token_ids[0] == first]
    counts = Counter(answer.token_ids[1] for answer in kept)
    assert sum(answer.acceptance_rate is not None for answer in kept) > 100
    assert guessed in chances
    return sum((counts[token] - len(kept) * p) ** 2 / (len(kept) * p) for token, p in chances.items()) < 21


def test_sampling_keeps_the_models_distribution(monkeypatch):
    with fastlook.load(tiny_checkpoint("llama"), **EXACT) as plain:
        first = plain.generate("Go", max_tokens=1).token_ids[0]
        logits, tokens = trace_logits(plain, "Go", forced=[first, 0])[1].topk(4)
    chances, guessed = dict(zip(tokens.tolist(), logits.softmax(0).tolist(), strict=True)), tokens[1].item()
    with drafted("llama", Scripted(lambda sequence, count: [guessed])) as model:
        assert distribution_is_kept(model, first, guessed, chances)
        sample = model._runner.ops.sample

        def too_lenient(*given):
            drawn = sample(*given)
            return drawn.masked_fill(drawn == tokens[0], guessed)

        monkeypatch.setattr(model._runner.ops, "sample", too_lenient)
        assert not distribution_is_kept(model, first, guessed, chances)


def test_a_failing_draft_model_costs_only_speed():
    with (
        drafted("llava_next", Scripted(lambda sequence, count: 1 / 0)) as model,
        pytest.warns(fastlook.FastlookWarning),
    ):
        assert model.generate(**REQUESTS[0]).token_ids == undrafted("llava_next")[0].token_ids


def test_another_vocabulary_is_refused(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "draft")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(fastlook.LoadError, match="differ in 2 tokens"):
        drafted("llava", folder)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"speculate": 3}, "speculate"),
        ({"draft": "ngram", "speculate": 0}, "speculate"),
        ({"draft": 3}, "draft"),
    ],
)
def test_bad_options_are_refused_by_name(options, param):
    with pytest.raises(fastlook.InputError) as caught:
        fastlook.load(tiny_checkpoint("llama"), **EXACT, **options)
    assert caught.value.param == param


@pytest.mark.gpu
@pytest.mark.parametrize("draft", ["ngram", "int4", "llava_next"])
def test_drafts_are_verified_inside_graphs(draft, replayed):
    request = REQUESTS[0] | {"regex": "([a-c]{2}xyzw){9}"} if draft == "ngram" else REQUESTS[0]
    place = tiny_checkpoint(draft) if draft == "llava_next" else draft
    with drafted("llava_next", place, device="cuda", dtype="float16") as model:
        replayed.clear()
        answer = model.generate(**request | {"logprobs": 0})
        assert any(shape.rows == 5 and shape.one_run for shape in replayed)
        stepwise = trace_logits(model, request["prompt"], request["images"], forced=answer.token_ids)
    assert answer.acceptance_rate > 0
    expected = stepwise.log_softmax(1).gather(1, torch.tensor(answer.token_ids)[:, None])[:, 0]
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx(expected.tolist(), abs=0.05)
