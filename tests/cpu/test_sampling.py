import itertools

import numpy as np
import torch

from fastlook._ops.reference_sampling import SETTINGS
from tests.cpu.processors import BF16, cpu_ops
from tests.support.batches import REFERENCE


def as_tensor(rows):
    return torch.from_numpy(np.array(rows, SETTINGS).view(np.int32).reshape(len(rows), -1))


def test_draws_are_the_reference_s():
    keys = np.random.default_rng(0).integers(2**32, size=(4, 2)).tolist()
    grid = itertools.product((0, 1e-38, 0.7, 5), (0, 0.3, 0.9, 1), (0, 0.05, 1), (0, 1, 20, 5000), keys)
    settings = as_tensor([(*values, *key) for *values, key in grid])
    logits = (torch.randn(len(settings), 1003) * 2).to(BF16).float()  # with ties
    logits[::3, 10:] = -torch.inf
    tokens = cpu_ops(BF16).sample(logits, settings)
    assert torch.equal(tokens, REFERENCE.sample(logits, settings))
    assert (tokens != logits.argmax(-1)).sum() > 50


def test_logits_that_are_not_finite_give_no_token():
    logits = torch.randn(4, 50)
    logits[0, 7], logits[1, 9], logits[2] = torch.nan, torch.inf, -torch.inf
    for temperature in (0, 1):
        tokens = cpu_ops(BF16).sample(logits, as_tensor([(temperature, 0.9, 0, 5, 1, 2)] * 4))
        assert (tokens < 0).tolist() == [True, True, True, False]
