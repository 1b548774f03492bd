"""Scores, labels and prompts' log-probabilities, against transformers."""

import math
from pathlib import Path

import pytest
import torch

import fastlook
from fastlook import InputError
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.model import load_checkpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image, reference_inputs, reference_logits, reference_model
from tests.support.recipes import VISION_FAMILIES

QUESTION = "What is there to say of the things that are in here?"
CANDIDATES = ["a", "cat", "caterpillar", "the cat that sat there is a cat that is rather thin", "cat"]


def load(family, **options):
    return load_checkpoint(open_checkpoint(tiny_checkpoint(family)), device="cpu", dtype="float32", **options)


def encode(family, text):
    return open_checkpoint(tiny_checkpoint(family)).tokenizer.encode(text, add_special_tokens=False)


def expected_score(family, question, images, tokens):
    logits = reference_logits(tiny_checkpoint(family), question, images, forced=tokens)
    return logits.log_softmax(-1)[range(len(tokens)), tokens].sum().item()


def count_rows(model):
    steps, forward = [], model._runner.forward
    model._runner.forward = lambda chunks: steps.append(sum(each.rows for each in chunks)) or forward(chunks)
    return steps


@pytest.mark.parametrize("family", ["mistral", "qwen3_vl", "qwen3_5_moe", "gemma4", "gemma4_unified"])
def test_scores_take_one_prefill_and_one_step(family):
    images = [random_image(90, 60)] if family in VISION_FAMILIES else None
    spelled = [encode(family, text) for text in CANDIDATES]
    with load(family) as model:
        steps = count_rows(model)
        length = model._count_tokens(QUESTION, images, {})
        for question in QUESTION, QUESTION, QUESTION + "?" * (-length % 16):  # the last fills its page
            expected = [expected_score(family, question, images, tokens) for tokens in spelled]
            steps.clear()
            assert model.score(question, images, candidates=CANDIDATES) == pytest.approx(expected, abs=1e-3)
            assert steps[1:] == [sum(len(tokens) - 1 for tokens in spelled)]
        assert model.stats().cache_tokens_in_use == 0


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5", {"chunk_rows": 24, "max_running": 2, "draft": "ngram"}),
        ("llama", {"context": 128, "max_running": 1}),
        ("llama", {"tensor_parallel": 2}),
    ],
)
def test_scores_where_candidates_cannot_all_run_at_once(family, options):
    expected = [expected_score(family, QUESTION, None, encode(family, text)) for text in CANDIDATES]
    model = (
        load(family, **options)
        if "max_running" in options
        else fastlook.load(tiny_checkpoint(family), device="cpu", dtype="float32", **options)
    )
    with model, model.stream("Something else", max_tokens=30, ignore_eos=True, skip_special_tokens=False):
        assert model.score(QUESTION, candidates=CANDIDATES) == pytest.approx(expected, abs=1e-3)


def test_labels_count_their_spellings_and_their_ending():
    family, labels = "llama", ["a", "at", "B", "b"]
    spellings = {"a": ["a", "A"], "at": ["at", "At"], "B": ["B"], "b": ["b"]}
    with load(family) as model:
        is_open = not model._vocabulary.spelled(model._prompts.build(QUESTION).token_ids)[-1].isspace()
        weights = {
            label: sum(
                math.exp(expected_score(family, QUESTION, None, [*encode(family, lead + text + stop), end]))
                for text in texts
                for lead in {"", " " * is_open}
                for stop in ("", ".")
                for end in model._end_tokens
            )
            for label, texts in spellings.items()
        }
        found = model.classify(QUESTION, labels=labels)
        assert found == pytest.approx({k: v / sum(weights.values()) for k, v in weights.items()}, rel=1e-3)
        assert list(found) == sorted(labels, key=weights.get, reverse=True)
        with model.stream(QUESTION, labels=labels) as stream:
            assert list(stream) == [next(iter(found))] == [stream.answer.text]
        answers = model.generate_many([{"prompt": each, "labels": labels} for each in ("Hi", QUESTION) * 3])
        assert answers[-1].labels == pytest.approx(found, rel=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_prompt_logprobs(family):
    folder, images = tiny_checkpoint(family), [random_image(90, 60)]
    inputs = reference_inputs(folder, QUESTION, images)
    ids, image_token = inputs["input_ids"][0].tolist(), reference_model(folder).config.image_token_id
    with torch.no_grad():
        expected = reference_model(folder)(**inputs).logits[0].log_softmax(-1)
    with load(family, chunk_rows=32, max_running=8) as model:
        plain = model.generate(QUESTION, images, max_tokens=3)  # whose pages must not stand in for any row
        answer = model.generate(QUESTION, images, max_tokens=3, prompt_logprobs=2)
    assert (plain.prompt_logprobs, plain.token_ids) == (None, answer.token_ids)
    assert answer.prompt_logprobs[0] is None
    for token, found, row in zip(ids[1:], answer.prompt_logprobs[1:], expected[:-1], strict=True):
        if token == image_token:
            assert found is None
        else:
            assert (found.token_id, found.logprob) == (token, pytest.approx(row[token].item(), abs=1e-3))
            assert [each.token_id for each in found.top] == row.topk(2).indices.tolist()


def test_bad_input_is_named_and_control_tokens_stay_text():
    with load("llama", context=128) as model:
        for arguments, words in [
            ({"labels": "cat"}, "labels must be a list"),
            ({"labels": None}, "labels must be a list"),
            ({"labels": ["cat", " cat"]}, "must differ"),
            ({"labels": ["\ud800"]}, "surrogate"),
            ({"labels": ["x" * 200]}, "context"),
            ({"labels": ["cat"], "temperature": 1}, "temperature does not apply"),
            ({"labels": ["cat"], "thinking": True}, "thinking does not apply"),
            ({"labels": ["cat"], "adapter": "a"}, "no adapter 'a'"),
        ]:
            with pytest.raises(InputError, match=words):
                model.classify("Hi", **arguments)
        end = model._token_name(min(model._end_tokens))
        assert len(model._prompts.encode_answer(end, "labels")) > 1


@pytest.mark.hub
def test_smolvlm_sees_coffee():
    photo = Path(__file__).parents[2] / "examples/photo.jpg"
    question = "Which is this: coffee, receipt, report, circle or dog? Answer with one word."
    with fastlook.load("HuggingFaceTB/SmolVLM-256M-Instruct") as model:
        found = model.classify(
            question, [photo], labels=["receipt", "report", "circle", "coffee", "dog"], max_image_tokens=64
        )
    assert next(iter(found)) == "coffee", found
    assert sum(found.values()) == pytest.approx(1)
