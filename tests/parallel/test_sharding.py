from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fastlook
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.sources import TensorSource
from fastlook._checkpoint.weights import Weights
from fastlook._engine.builder import load_runner, plan_engine
from fastlook._engine.config import EngineConfig
from fastlook._models.layers.loader import Loader, Projection
from fastlook._ops.reference import Ops
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from tests.support.checkpoints import tiny_checkpoint

CPU = torch.device("cpu")
DOWN, UP = "model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp.up_proj.weight"
SCHEMES = [Scheme("int8"), Scheme("fp8"), Scheme("int4"), Scheme("int4", 32), Scheme("int4", -1)]


def packed(weight):
    """A checkpoint that is stored quantized."""
    return SimpleNamespace(has=lambda name: False, matrix=lambda *_: weight)


def shards(name, source, shape, scheme=None):
    projection = Projection({name.removesuffix(".weight"): shape[0]}, shape[1], all_reduced=name == DOWN)
    loader = Loader(
        Weights(source, CPU, torch.float32), Ops(CPU, torch.float32), scheme and make_quantizer(scheme)
    )
    return [replace(loader, rank=rank, ranks=2).linear(projection).weight for rank in range(2)]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("name", "axis", "shape"), [(UP, 0, (192, 384)), (DOWN, 1, (384, 192))])
def test_shards_are_exactly_the_parts_of_the_quantized_matrix(scheme, name, axis, shape):
    """192 columns end inside a group of 128."""
    matrix = torch.randn(384, 384, generator=torch.Generator().manual_seed(0))
    whole = make_quantizer(scheme)(matrix)
    for source, to_apply in ((TensorSource({name: matrix}), scheme), (packed(whole), None)):
        parts = shards(name, source, shape, to_apply)
        assert torch.equal(torch.cat([part.dequantize() for part in parts], axis), whole.dequantize())
        assert all(part.codes.untyped_storage().nbytes() == whole.codes.nbytes // 2 for part in parts)


def test_groups_that_cannot_be_split_are_refused():
    whole = make_quantizer(Scheme("int4", 64))(torch.randn(8, 160))
    for weight, complaint in ((whole, "80 columns"), (replace(whole, order=torch.arange(160)), "desc_act")):
        with pytest.raises(fastlook.LoadError, match=complaint):
            shards(DOWN, packed(weight), (8, 80))


def test_a_follower_reads_half_of_each_layer_and_nothing_else():
    checkpoint = open_checkpoint(tiny_checkpoint("llava"))

    def layer_bytes(rank, ranks):
        group = SimpleNamespace(rank=rank, device=CPU, sharing=1, gather=lambda _, value: [value])
        decoder = load_runner(
            plan_engine(EngineConfig(checkpoint, tensor_parallel=ranks, group=group, ops=Ops))
        ).decoder
        return sum(
            linear.weight.untyped_storage().nbytes() for block in decoder.blocks for linear in block.linears
        )

    half = layer_bytes(1, 2)
    read = checkpoint.weights.used
    assert read and not [name for name in read if "vision" in name or "embed" in name or "head" in name]
    assert 2 * half == layer_bytes(0, 1)


@pytest.mark.parametrize(
    ("ranks", "complaint"),
    [(4, "2 key-value heads.*These do: 1, 2"), (3, "must divide"), (0, "at least 1"), ("2", "whole number")],
)
def test_a_count_that_does_not_fit_is_refused(ranks, complaint):
    with pytest.raises(fastlook.InputError, match=complaint):
        fastlook.load(tiny_checkpoint("llama"), device="cpu", tensor_parallel=ranks)
