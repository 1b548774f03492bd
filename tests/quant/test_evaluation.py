import json
import math
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastlook
from fastlook import GenerationError
from fastlook._tools import evaluation
from fastlook._tools.exchanges import Exchange
from fastlook._tools.scores import score
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import run
from tests.support.oracle import random_image, reference_logits
from tests.support.recipes import FAMILIES
from tests.support.tokens import tiny_tokenizer
from tests.support.tracing import trace_logits

SAVED = Path(__file__).parent / "format-1" / "int4"
ON_CPU = ("--device", "cpu", "--dtype", "float32", "--context", 1024)
SMALL = {"device": "cpu", "dtype": "float32", "context": 1024}


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_one_pass_gives_the_logits_of_decoding_token_by_token(family):
    answer = list(range(40, 46))
    with fastlook.load(tiny_checkpoint(family), **SMALL) as model:
        images = [random_image(70, 50)] if model.supports_images else None
        predictions = evaluation.predict(model, [Exchange(model._prompts.build("Well?", images), answer)])
        expected = trace_logits(model, "Well?", images, forced=answer)
    torch.testing.assert_close(torch.cat(list(predictions.logits())), expected, atol=1e-3, rtol=0)


def test_scores_of_known_distributions():
    reference = torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.8, 0.1]]).log()
    other = torch.tensor([[0.25, 0.625, 0.125], [0.1, 0.8, 0.1]]).log() + 3
    scores = score(zip(reference.split(1), other.split(1), torch.tensor([[0], [1]]), strict=True))
    assert scores.kl_divergence == pytest.approx((0.75 * math.log(2) + 0.25 * math.log(0.4)) / 2, rel=1e-5)
    assert (scores.tokens, scores.top1_agreement) == (2, 0.5)
    assert scores.perplexity == pytest.approx((0.25 * 0.8) ** -0.5)
    assert scores.reference_perplexity == pytest.approx((0.5 * 0.8) ** -0.5)


def test_logits_that_overflowed_are_no_score():
    with pytest.raises(GenerationError, match="The quantized model"):
        score([(torch.zeros(1, 3), torch.full((1, 3), torch.nan), torch.tensor([0]))])


def test_the_figures_match_those_worked_out_from_transformers(manifest):
    folder, answer = tiny_checkpoint("llava"), "A dog on a beach. " * 5
    rows = manifest({"image": "1.png", "prompt": "Well?", "answer": answer}, {"prompt": "Left out"})
    done = run("eval", folder, "--quantize", "int4", "--data", rows, "--examples", 1, "--json", *ON_CPU)

    tokens, images = tiny_tokenizer().encode(answer, add_special_tokens=False), [random_image(70, 50, 1)]
    expected = reference_logits(folder, "Well?", images, forced=tokens).log_softmax(1)
    with fastlook.load(folder, quantize="int4", **SMALL) as model:
        actual = trace_logits(model, "Well?", images, forced=tokens).log_softmax(1)
    assert json.loads(done.out) == pytest.approx(
        {
            "tokens": len(tokens),
            "kl_divergence": F.kl_div(actual, expected, reduction="batchmean", log_target=True).item(),
            "top1_agreement": (actual.argmax(1) == expected.argmax(1)).float().mean().item(),
            "perplexity": F.nll_loss(actual, torch.tensor(tokens)).exp().item(),
            "reference_perplexity": F.nll_loss(expected, torch.tensor(tokens)).exp().item(),
        },
        rel=1e-3,
    )


@pytest.mark.parametrize(("family", "examples"), [("llama", 4), ("llava", 8)])
def test_it_needs_no_data_and_holds_one_model_at_a_time(monkeypatch, family, examples):
    real, layers = evaluation.load_checkpoint, []

    def load(*arguments, **loading):
        assert not any(layer() for layer in layers)
        model = real(*arguments, **loading)
        layers.append(weakref.ref(model._runner.decoder.blocks[0]))
        return model

    monkeypatch.setattr(evaluation, "load_checkpoint", load)
    done = run("eval", tiny_checkpoint(family), "--quantize", "int8", "--max-tokens", 1, *ON_CPU)
    assert done.status == 0 and len(layers) == 2 and "--data" in done.err
    assert done.out.startswith(f"Answer tokens    {examples}\nKL divergence    0.00")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "Hi"}, {"image": "absent.png"}], "line 2: "),
        ([{"label": "cat"}], "line 1 has neither an image nor a prompt"),
        ([{}], "has no rows"),
        ([{"prompt": "Hi", "answer": ["a"]}], "line 1: 'answer' must be a string"),
        ([{"prompt": "Hi"}, {"image": "0.png"}], "reads only text"),
        ([{"prompt": "Hi", "answer": "x" * 2000}], "line 1: The answer has 2000 tokens"),
    ],
)
def test_a_bad_row_is_pointed_out(manifest, rows, message):
    done = run("eval", tiny_checkpoint("llama"), "--quantize", "int4", "--data", manifest(*rows), *ON_CPU)
    assert done.status == 1 and message in done.err and "rows.jsonl" in done.err


def test_models_that_cannot_be_compared_are_refused():
    model = tiny_checkpoint("llama")
    for arguments, message in [
        ([model], "Give one of"),
        ([model, "--quantize", "int4", "--against", SAVED], "Give one of"),
        ([model, "--against", SAVED, "--group-size", 64], "has its own"),
        ([model, "--against", model], "is not quantized"),
        ([model, "--against", SAVED], "is not a quantized"),
        ([SAVED, "--quantize", "int4"], "already int4"),
    ]:
        done = run("eval", *arguments)
        assert done.status == 1 and message in done.err
