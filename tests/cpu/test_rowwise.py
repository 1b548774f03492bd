import pytest
import torch

from fastlook._ops.types import Norm
from tests.cpu.checks import assert_matches
from tests.cpu.processors import BF16, FP32, VARIANTS, cpu_ops
from tests.support.batches import REFERENCE, moved


@pytest.mark.parametrize(("dtype", "level"), VARIANTS)
def test_norms_and_activations_match_the_reference(dtype, level):
    ops = cpu_ops(dtype, level)
    x = (torch.randn(67, 140) * 3).to(dtype)[:, ::2]
    norm = Norm(torch.randn(70).to(dtype), 0.5)
    assert_matches(ops.rms_norm(x, norm), REFERENCE.rms_norm(x.float(), moved(norm, "cpu", FP32)))
    for activation in ("silu", "gelu", "gelu_tanh", "quick_gelu"):
        assert_matches(ops.gate(x, activation), REFERENCE.gate(x.float(), activation))
        assert_matches(ops.activate(x.clone(), activation), REFERENCE.activate(x.float(), activation))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "quick_gelu"])
def test_activations_hold_over_the_whole_range(activation):
    x = torch.cat([torch.linspace(-200, 200, 69_997), torch.tensor([-1e9, 1e9, torch.nan])]).view(-1, 70)
    for dtype, tolerance in ((FP32, 2e-6), (BF16, 2**-8)):
        expected = REFERENCE.activate(x.to(dtype).double(), activation)
        actual = cpu_ops(dtype).activate(x.to(dtype, copy=True), activation).double()
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=1e-7, equal_nan=True)
