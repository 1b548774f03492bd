"""Real processes, which meet on loopback. Each takes seconds to start, so a test asks much of one."""

import socket
import sys

import pytest
import torch

import fastlook
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.model import load_checkpoint
from fastlook._parallel import launcher
from tests.speculation.heads import MultiToken, head_of
from tests.support.checkpoints import save_checkpoint, tiny_checkpoint
from tests.support.command import python
from tests.support.oracle import random_image
from tests.support.tracing import trace_logits

QUESTION, IMAGE, FORCED = "What is the matter here?", random_image(150, 90), [5, 17, 101, 42]
EXACT = {"device": "cpu", "dtype": "float32"}


def requests():
    """The last is longer than a step."""
    texts = [QUESTION, "Hi", "the cat is here " * 130]
    return [
        {"prompt": text, "images": random_image(60 + 50 * index, 90), "max_tokens": 12, "ignore_eos": True}
        for index, text in enumerate(texts)
    ]


def results(model):
    logits = trace_logits(model, QUESTION, IMAGE, forced=FORCED)
    return logits, [answer.token_ids for answer in model.generate_many(requests())]


def assert_like_one_process(model, folder, **options):
    with fastlook.load(folder, **EXACT, **options) as single:
        expected_logits, expected_tokens = results(single)
    logits, tokens = results(model)
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)
    assert tokens == expected_tokens


def children_of(model):
    return model._runner.group.on_close.__self__


def test_float32_with_deep_features_drafts_and_a_clean_end():
    folder = tiny_checkpoint("qwen3_vl")
    with fastlook.load(folder, tensor_parallel=2, draft="ngram", context=2048, **EXACT) as model:
        model._runner.runs_ahead, model._runner.ops.short_run = True, 16  # as on a GPU
        assert model._runner.decoder.config.blocks[0].mixer.heads == 2
        assert_like_one_process(model, folder)
        looping = {"prompt": "Go", "max_tokens": 40, "logit_bias": {90: 8, 91: 8}, "logprobs": 0}
        with fastlook.load(folder, **EXACT) as single:
            expected, drafted = single.generate(**looping), model.generate(**looping)
        assert drafted.token_ids == expected.token_ids and 0 < drafted.acceptance_rate < 1
        assert drafted.logprobs[-1].logprob == pytest.approx(expected.logprobs[-1].logprob, abs=1e-3)
        model.clear_caches()
        first_size = model.stats().cache_tokens
        long = [{"prompt": f"{n} " + "abc " * 300, "max_tokens": 3, "ignore_eos": True} for n in range(3)]
        together = [answer.token_ids for answer in model.generate_many(long)]
        assert model.stats().cache_tokens > first_size
        model.clear_caches()
        assert together == [model.generate(**request).token_ids for request in long]
        children = children_of(model)
    assert [process.returncode for process in children.processes] == [0]
    assert not children._folder.exists()
    assert not torch.distributed.is_initialized()


def test_int8_with_biases_and_then_a_rank_that_dies(tmp_path):
    folder = save_checkpoint("llava", tmp_path, {"text_config": {"attention_bias": True, "mlp_bias": True}})
    with fastlook.load(folder, tensor_parallel=2, quantize="int8", **EXACT) as model:
        assert_like_one_process(model, folder, quantize="int8")
        stream = model.stream(QUESTION, ignore_eos=True)
        next(stream)
        children_of(model).processes[0].kill()
        with pytest.raises(fastlook.GenerationError, match=r"rank.*Load the model again"):
            list(stream)
        with pytest.raises(fastlook.GenerationError, match="rank"):
            model.generate(QUESTION)
        assert not model.stats().healthy


def test_a_rank_that_cannot_start(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(fastlook.LoadError, match="rank 1 ended with status 1"):
        fastlook.load(tiny_checkpoint("llama"), tensor_parallel=2, **EXACT)


def test_the_command_under_torchrun():
    folder = tiny_checkpoint("llama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    flags = "--tensor-parallel 2 --device cpu --dtype float32 --max-tokens 8 --regex [a-z]+"
    ask = ("-m", "fastlook", "ask", "Hi", "--model", folder, *flags.split())
    done = python(*torchrun.split(), *ask, timeout=180)
    with fastlook.load(folder, **EXACT) as single:
        assert done.stdout == single.generate("Hi", max_tokens=8, regex="[a-z]+").text + "\n"


def test_torchrun_must_start_as_many_as_asked(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(fastlook.InputError, match="torchrun started 3"):
        fastlook.load(tiny_checkpoint("llama"), tensor_parallel=2, **EXACT)


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_two_ranks_on_gpus(quantize, monkeypatch):
    """With one GPU, both ranks share it and talk through gloo instead of NCCL."""
    folder, options = tiny_checkpoint("llava_next"), {"dtype": "float16", "quantize": quantize}
    if torch.cuda.device_count() == 1:
        with pytest.raises(fastlook.LoadError, match="need 2 GPUs"):
            fastlook.load(folder, tensor_parallel=2)
        monkeypatch.setattr(launcher, "devices_for", lambda _, count: [torch.device("cuda", 0)] * count)
    with fastlook.load(folder, **options) as single:
        expected = trace_logits(single, QUESTION, IMAGE, forced=FORCED)
    with fastlook.load(folder, tensor_parallel=2, **options) as model:
        logits, tokens = results(model)
    assert (logits - expected).norm() < 0.02 * expected.norm()
    assert [len(answer) for answer in tokens] == [12] * 3


@pytest.mark.gpu
def test_a_group_of_one_keeps_graphs_and_runs_ahead_with_drafts(tmp_path, replayed):
    """Every NCCL call is made, inside the graphs too."""
    checkpoint, options = (
        open_checkpoint(tiny_checkpoint("llava_next")),
        {"dtype": "float16", "draft": "ngram"},
    )
    request = {"prompt": QUESTION, "images": IMAGE, "max_tokens": 40, "logit_bias": {90: 100}, "logprobs": 0}
    with load_checkpoint(checkpoint, **options) as single:
        expected = single.generate(**request)
    group = launcher.local_group(tmp_path, 0, [torch.device("cuda", 0)])
    group.connect()
    with load_checkpoint(checkpoint, group=group, **options) as model:
        assert group._nccl and model._runner.runs_ahead
        replayed.clear()
        answer = model.generate(**request)
    assert answer.logprobs == expected.logprobs and answer.acceptance_rate == 1
    assert {1, 5} <= {shape.rows for shape in replayed}


def test_quantized_experts():
    folder = tiny_checkpoint("qwen3_vl_moe")
    with fastlook.load(folder, tensor_parallel=2, quantize="int4", context=2048, **EXACT) as model:
        assert model._runner.decoder.config.blocks[0].ffn.width == 32
        assert_like_one_process(model, folder, quantize="int4")


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_recurrent_layers_with_a_draft_head_and_shared_keys(family):
    options = (
        head_of(MultiToken, family).options
        if family.startswith("qwen")
        else {"model": tiny_checkpoint(family)}
    )
    with fastlook.load(**options, tensor_parallel=2, context=2048, **EXACT) as model:
        assert_like_one_process(model, tiny_checkpoint(family))
        assert bool(model.stats().drafted_tokens) == ("draft" in options)
