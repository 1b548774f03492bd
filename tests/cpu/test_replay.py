"""Blocks that are replayed from their recorded kernel calls."""

import pytest
import torch

import fastlook
from fastlook._ops import cpu
from fastlook._ops.cpu_replay import Recording, record
from fastlook._ops.types import LinearSpec
from tests.cpu.processors import FP32, cpu_ops
from tests.support.checkpoints import tiny_checkpoint

OPS = cpu_ops(FP32)
UP, DOWN = OPS.prepare(torch.randn(48, 16)), OPS.prepare(torch.randn(16, 24))


def mlp(residual, x):
    return OPS.mlp(x, UP, DOWN, LinearSpec(gate="silu"), residual)


def test_a_recording_follows_its_inputs_to_other_addresses():
    first = torch.randn(2, 16), torch.randn(5, 16)[3:]
    _, recording = record(OPS._compiler, lambda: mlp(*first), first)
    kept = [x.clone() for x in first]
    bystanders = [torch.zeros(2, 24) for _ in range(50)]  # they would get any buffer that it let go

    residual, x = torch.randn(4, 16)[1:3], torch.randn(2, 16)
    expected = mlp(residual.clone(), x)
    recording.replay((residual, x))
    assert torch.equal(residual, expected)
    assert all(map(torch.equal, first, kept)) and not any(map(torch.any, bystanders))


@pytest.mark.parametrize(
    "function",
    [
        lambda residual, x: mlp(residual, x).mul_(2),
        lambda residual, x: mlp(residual, x) if x.tolist() else residual,
        lambda residual, x: mlp(x, residual),
    ],
    ids=["PyTorch writes", "Python reads", "the result is elsewhere"],
)
def test_work_that_a_list_of_calls_would_lose_is_not_recorded(function):
    inputs = torch.randn(2, 16), torch.randn(2, 16)
    expected = function(*(x.clone() for x in inputs))
    result, recording = record(OPS._compiler, lambda: function(*inputs), inputs)
    assert recording is None and torch.equal(result, expected)


def test_an_input_that_must_be_copied_is_not_recorded():
    inputs = torch.randn(2, 16), torch.randn(16, 2).T
    assert record(OPS._compiler, lambda: mlp(*inputs), inputs)[1] is None


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_replays_change_no_answer_as_sequences_grow_and_end(family, monkeypatch):
    def logprobs():
        # The longest passes 256 keys, where attention gains a split.
        options = {"logprobs": 0, "ignore_eos": True, "temperature": 1, "seed": 0}
        requests = [{"prompt": "Hello" * n, "max_tokens": 100 * n, **options} for n in (1, 2, 3)]
        folder = tiny_checkpoint(family)
        with fastlook.load(folder, device="cpu", dtype=FP32, quantize="int8") as model:
            return [entry.logprob for answer in model.generate_many(requests) for entry in answer.logprobs]

    def counted(recording, inputs):
        rows.add(len(inputs[0]))
        replay(recording, inputs)

    rows, replay = set(), Recording.replay
    monkeypatch.setattr(Recording, "replay", counted)
    replayed = logprobs()
    assert rows == {1, 2, 3}
    monkeypatch.setattr(cpu, "_MOST_REPLAYED_ROWS", 0)
    assert replayed == pytest.approx(logprobs(), abs=1e-4)
