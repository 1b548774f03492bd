"""Scores and adapters on the kernels and in the graphs, against the reference operations on a CPU."""

import numpy as np
import pytest
import torch

from fastlook._bench.random_weights import RandomAdapter
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.model import load_checkpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image

pytestmark = pytest.mark.gpu
QUESTION, CANDIDATES = "What is there to say of the things that are in here?", ["a", "cat", "the caterpillar"]


def measure(family, **options):
    adapters = {name: RandomAdapter(name, torch.device("cpu")) for name in "ab"}
    images = [random_image(150, 90)]
    with load_checkpoint(open_checkpoint(tiny_checkpoint(family)), adapters=adapters, **options) as model:
        scores = [
            model.score(QUESTION, images, candidates=CANDIDATES, adapter=name) for name in (None, *"ab")
        ]
        requests = [
            {"prompt": QUESTION, "adapter": name, "prompt_logprobs": 0, "max_tokens": 4}
            for name in (None, *"ab")
        ]
        prompts = [
            [token.logprob for token in each.prompt_logprobs[1:]] for each in model.generate_many(requests)
        ]
        return (
            np.array(scores),
            np.array(prompts),
            np.stack([model.embed(QUESTION, adapter=name) for name in (None, *"ab")]),
        )


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_in_float16(family, replayed):
    expected = measure(family, device="cpu", dtype="float32")
    for actual, exact in zip(measure(family, device="cuda", dtype="float16"), expected, strict=True):
        # Each result is far nearer to its own adapter's than the adapters are to one another.
        assert np.linalg.norm(actual - exact) < 0.2 * np.linalg.norm(exact - np.roll(exact, 1, 0))
    assert any(shape.adapted for shape in replayed)
