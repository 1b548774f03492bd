import torch

from tests.support.batches import assert_rounds_to


def assert_matches(actual, expected, roundings=2):
    """Within a few roundings of the float32 reference; in float32, where sums' orders differ, 1e-5."""
    assert actual.shape == expected.shape
    assert_rounds_to(actual, expected, actual.dtype, 160 if actual.dtype == torch.float32 else roundings)
