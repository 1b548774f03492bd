import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fastlook._ops.reference_sampling import SETTINGS
from fastlook._runtime.sampler import _noise_key
from tests.support.batches import BF16, REFERENCE

CHOICES = [  # temperature, top_p, min_p, top_k
    (0, 1, 0, 0),
    (1, 1, 0, 0),
    (3, 1, 0, 5),
    (1.5, 0.6, 0, 0),
    (4, 0.7, 0, 20),
    (2, 1, 0.3, 0),
    (5, 0, 0, 0),
    (1e-20, 0.9, 0.1, 50),
]


def settings_tensor(choices):
    rows = [(*choice, *_noise_key(7, place)) for place, choice in enumerate(choices)]
    return torch.from_numpy(np.array(rows, SETTINGS).view(np.int32).reshape(len(rows), -1))


@pytest.mark.parametrize(
    ("vocab_size", "repeats"), [(301, 2), (20_001, 2), pytest.param(151_936, 16, marks=pytest.mark.gpu)]
)
def test_the_kernel_draws_the_reference_tokens(fast_ops, vocab_size, repeats):
    ops, settings = fast_ops(BF16), settings_tensor(CHOICES * repeats)
    logits = 3 * torch.randn(len(settings), vocab_size)
    logits[:, ::7] = -torch.inf
    actual = ops.sample(logits.to(ops.device), settings.to(ops.device))
    assert actual.tolist() == REFERENCE.sample(logits, settings).tolist()


def test_non_finite_logits_give_no_token_and_ties_give_the_first(fast_ops):
    ops, settings = fast_ops(BF16), settings_tensor([CHOICES[0], CHOICES[1], CHOICES[4], CHOICES[0]])
    logits = torch.randn(4, 2000)
    logits[0, 1500], logits[1, 3], logits[2], logits[3, [1999, 1030, 1500]] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        9,
    )
    for each in (ops, REFERENCE):
        assert each.sample(logits.to(each.device), settings.to(each.device)).tolist() == [-1, -1, -1, 1030]


@pytest.mark.parametrize("choice", CHOICES[1:6])
def test_draws_follow_transformers_distribution(choice):
    temperature, top_p, min_p, top_k = choice
    logits, draws = 2 * torch.randn(1, 40, generator=torch.Generator().manual_seed(1)), 20_000
    scores = TemperatureLogitsWarper(float(temperature))(None, logits)
    for warper in (TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0] * draws
    counts = REFERENCE.sample(logits.expand(draws, -1), settings_tensor([choice] * draws)).bincount(
        minlength=40
    )
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 1).all()


def test_masks_keep_exactly_the_allowed_tokens(fast_ops):
    ops, logits = fast_ops(BF16), torch.randn(3, 70)
    keep = np.random.default_rng(0).random((3, 96)) < 0.5
    allowed = torch.from_numpy(np.packbits(keep, axis=1, bitorder="little").view(np.int32))
    for each in (ops, REFERENCE):
        masked = logits.to(each.device, copy=True)
        each.mask_logits(masked, allowed.to(each.device))
        assert torch.equal(masked.cpu(), logits.masked_fill(~torch.from_numpy(keep[:, :70]), -torch.inf))
