import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import fastlook
from fastlook import FastlookWarning, InputError, LoadError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import run
from tests.support.oracle import reference_logits
from tests.support.tracing import trace_logits

SMALL = {"device": "cpu", "dtype": "float32", "context": 512}
PROMPT, FORCED = "What is there to say of the things that are in here? " * 2, [40, 50, 60, 70]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "gemma4"])
def test_logits_stay_close_and_the_prefix_cache_changes_nothing(family):
    folder = tiny_checkpoint(family)
    expected = reference_logits(folder, PROMPT, None, forced=FORCED)
    with fastlook.load(folder, kv_dtype="fp8", **SMALL) as model:
        fresh, again = (trace_logits(model, PROMPT, forced=FORCED) for _ in range(2))
        assert model.generate(PROMPT, max_tokens=1).cached_tokens
    assert 0.002 < (fresh - expected).norm() / expected.norm() < 0.08
    torch.testing.assert_close(again, fresh, atol=1e-3, rtol=0)


def test_the_plan_counts_the_bytes_that_the_cache_takes():
    def planned_and_held(**options):
        with fastlook.load(tiny_checkpoint("llama"), **SMALL, **options) as model:
            runner = model._runner
            return runner.decoder.config.page_bytes(4)[0], sum(each[0].nbytes for each in runner.cache.layers)

    planned, held = planned_and_held(kv_dtype="fp8")
    assert planned == held < planned_and_held()[1] / 3


def test_keys_with_huge_biases_are_refused(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("qwen2"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.self_attn.k_proj.bias"][-1] = -170
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(LoadError, match=r"as large as 170.*Leave kv_dtype out"):
        fastlook.load(folder, kv_dtype="fp8", **SMALL)


def test_what_cannot_be_done_is_said():
    folder = tiny_checkpoint("llama")
    for options in {"kv_dtype": "int8"}, {"kv_dtype": "fp8", "compile": True}:
        with pytest.raises(InputError, match="kv_dtype"):
            fastlook.load(folder, **SMALL, **options)
    with pytest.warns(FastlookWarning, match="only on a GPU"):
        fastlook.load(folder, kv_dtype="fp8", quantize="int8", **SMALL).close()


def test_eval_judges_the_cache_alone():
    flags = ["--device", "cpu", "--dtype", "float32", "--max-tokens", 8, "--json"]
    done = run("eval", tiny_checkpoint("llama"), "--kv-dtype", "fp8", *flags)
    assert 1e-6 < json.loads(done.out)["kl_divergence"] < 0.05
