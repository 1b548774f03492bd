import json
import random

import pytest
import torch

import fastlook
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.weights import Weights, WeightSource
from fastlook._models.layers.loader import Loader
from fastlook._models.registry import family_of
from fastlook._ops.reference import Ops
from fastlook._quant.gptq import quantize_gptq
from fastlook._quant.scheme import Scheme
from fastlook._tools import calibration
from fastlook._tools.passages import embed_passage, run_passage
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import run
from tests.support.oracle import random_image

ON_CPU = ("--device", "cpu", "--dtype", "float32")


@pytest.mark.parametrize("name", ["qwen2", "qwen3_vl", "glm_ocr"])  # a window; deep features; reordered rows
@torch.inference_mode()
def test_each_layer_is_calibrated_on_what_the_quantized_layers_before_it_give(name, monkeypatch):
    checkpoint = open_checkpoint(tiny_checkpoint(name))
    family, weights = family_of(checkpoint), Weights(checkpoint.weights, torch.device("cpu"), torch.float32)
    with fastlook.load(tiny_checkpoint(name), device="cpu", dtype="float32", context=512) as model:
        prompt = model._prompts.build("What is it?", [random_image(70, 50)] if family.vision else None)
        passage = embed_passage(model._runner, prompt, list(range(30, 70)))
    seen = []
    monkeypatch.setattr(
        calibration, "quantize_gptq", lambda *given: seen.append(given[1]) or quantize_gptq(*given)
    )
    matrices = list(calibration.calibrate(family, weights, [passage], Scheme("int4")))
    each = 6 if name == "glm_ocr" else 7
    assert len(matrices) == each * len(family.decoder.blocks)

    class Watching(Ops):
        def matmul(self, x, linear):
            moments[linear] = x.T @ x
            return super().matmul(x, linear)

    class FirstLayerQuantized(WeightSource):
        has, tensor = staticmethod(checkpoint.weights.has), staticmethod(checkpoint.weights.tensor)

        def matrix(self, name, *rest):
            return dict(matrices[:each]).get(name) or self.tensor(name, *rest)

    moments = {}
    changed = Weights(FirstLayerQuantized(), weights.device, weights.dtype)
    (decoder,) = family.load_decoders(Loader(changed, Watching(weights.device, weights.dtype)))
    run_passage(decoder, passage)
    second = decoder.blocks[1]
    for given, linear in zip(seen[4:8], second.linears[::-1], strict=True):
        torch.testing.assert_close(given, moments[linear], atol=1e-3, rtol=1e-4)


def test_gptq_beats_hqq_on_examples_that_it_has_not_seen(manifest, tmp_path):
    model, out, words = tiny_checkpoint("llava"), tmp_path / "out", random.Random(0)
    rows = [
        {
            "image": f"{n}.png",
            "answer": " ".join(words.choices(["a", "red", "dog", "sits", "by", "it."], k=40)),
        }
        for n in range(12)
    ]
    seen = manifest(*rows[:8], {"image": "0.png"}, {"prompt": "Hi"})
    done = run("quantize", model, out, "--to", "int4", "--calibration", seen, "--max-tokens", 4, *ON_CPU)
    assert done.status == 0 and "by gptq" in done.err

    judge = ("eval", model, "--data", manifest(*rows[8:], name="unseen.jsonl"), "--json", *ON_CPU)
    gptq, hqq = (json.loads(run(*judge, *way).out) for way in (("--against", out), ("--quantize", "int4")))
    assert 0 < gptq["kl_divergence"] < 0.5 * hqq["kl_divergence"]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_recurrent_layers_and_shared_keys_are_calibrated(family, manifest, tmp_path):
    """On the examples that it saw, which shows that each layer was given its true inputs."""
    seen = manifest(*({"image": f"{n}.png", "answer": "A red dog sits by it. " * 2} for n in range(2)))
    model, out = tiny_checkpoint(family), tmp_path / "out"
    assert run("quantize", model, out, "--to", "int4", "--calibration", seen, *ON_CPU).status == 0
    judge = ("eval", model, "--data", seen, "--json", *ON_CPU)
    gptq, hqq = (json.loads(run(*judge, *way).out) for way in (("--against", out), ("--quantize", "int4")))
    assert 0 < gptq["kl_divergence"] < 0.5 * hqq["kl_divergence"]
