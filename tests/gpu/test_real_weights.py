"""The tuned path on real SmolVLM-256M, where it is in the Hub's cache or can be downloaded."""

from functools import cache
from pathlib import Path

import pytest
import torch
from PIL import Image

import fastlook
from fastlook._checkpoint.loader import open_checkpoint
from tests.support.oracle import reference_logits, reference_model

pytestmark = [pytest.mark.gpu, pytest.mark.hub]

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXAMPLES = Path(__file__).parents[2] / "examples"
GREEDY = {"max_tokens": 64, "temperature": 0}
QUESTIONS = [
    ("Describe this photo in detail.", "photo"),
    ("What is on the table, and what is it for?", "photo"),
    ("Read this page aloud.", "page"),
    ("What kind of document is this, and what does it say?", "page"),
]


@pytest.fixture(scope="module", autouse=True)
def weights():
    try:
        open_checkpoint(SMOLVLM)
    except fastlook.LoadError as error:
        pytest.skip(str(error))
    yield
    reference_model.cache_clear()


@cache
def pictures():
    page = next(fastlook.read_pages(EXAMPLES / "report.pdf"))
    return {"photo": Image.open(EXAMPLES / "photo.jpg").convert("RGB"), "page": page}


@cache
def agreed(question, picture, tokens):
    logits = reference_logits(SMOLVLM, question, [pictures()[picture]], forced=list(tokens))
    return logits.argmax(1) == torch.tensor(tokens)


def agrees(answers, expected):
    """Whether float32 transformers would choose that share of their tokens, within three standard errors."""
    each = [agreed(*asked, tuple(answer.token_ids)) for asked, answer in zip(QUESTIONS, answers, strict=True)]
    share, count = torch.cat(each).float().mean().item(), sum(map(len, each))
    print(f"{share:.0%} of {count} tokens agree")
    assert count >= 100
    return share >= expected - 3 * (expected * (1 - expected) / count) ** 0.5


def requests():
    return [{"prompt": text, "images": [pictures()[picture]], **GREEDY} for text, picture in QUESTIONS]


# The shares are those in docs/benchmarks.md, each the lower of alone and in a crowd.
@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"dtype": "float16"}, 0.99),
        ({}, 0.99),
        ({"quantize": "int8"}, 0.98),
        ({"quantize": "fp8"}, 0.92),
        ({"quantize": "int4"}, 0.78),
        ({"draft": "ngram"}, 0.98),
    ],
    ids=["float16", "bfloat16", "int8", "fp8", "int4", "drafts"],
)
def test_greedy_tokens_are_transformers_alone_and_among_40_requests(options, share):
    crowd = [{"prompt": f"Count on from {n}.", "ignore_eos": True, **GREEDY} for n in range(36)]
    with fastlook.load(SMOLVLM, device="cuda", **options) as model:
        assert agrees([model.generate(**request) for request in requests()], share)
        model.clear_caches()
        assert agrees(model.generate_many(requests() + crowd)[: len(QUESTIONS)], share)


def test_a_planted_fault_fails(monkeypatch):
    with fastlook.load(SMOLVLM, device="cuda") as model:
        ops = model._runner.ops
        merge = ops.merge_features  # a picture's rows in the wrong order
        monkeypatch.setattr(ops, "merge_features", lambda hidden, rows, x: merge(hidden, rows, x.flip(0)))
        assert not agrees([model.generate(**request) for request in requests()], 0.99)
