import weakref

import pytest
import torch

import fastlook
from fastlook._dropin.hqq import Int4Linear, is_hqq
from tests.dropin.in_memory import QUESTION, fresh, own_logits, storages
from tests.support.oracle import random_image
from tests.support.tracing import trace_logits

hqq = pytest.importorskip("hqq.core.quantize")


def quantize(model, only="", **settings):
    """Grids hold what float16 can, as they do on a GPU, so that float32 can be compared closely."""
    config = hqq.BaseQuantizeConfig(**{"nbits": 4, "group_size": 64, "axis": 1} | settings)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and name != "lm_head" and only in name:
            packed = hqq.HQQLinear(layer, config, compute_dtype=model.dtype, device=str(model.device))
            packed.meta |= {key: packed.meta[key].half().to(model.dtype) for key in ("scale", "zero")}
            model.set_submodule(name, packed)
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("qwen2", {"group_size": None, "view_as_float": True}), ("llava", {"group_size": 32})],
)
def test_layers_are_replaced_and_both_models_compute_what_hqq_did(family, settings):
    model, processor = fresh(family)
    images = [random_image(80, 60)] if family == "llava" else None
    dense = own_logits(model, family, images)
    expected = own_logits(quantize(model, **settings), family, images)
    assert (expected - dense).abs().max() > 0.1
    layers = model.get_decoder().layers
    old = [weakref.ref(module) for module in layers.modules() if is_hqq(module)]

    for _ in range(2):  # the second time finds them replaced
        with fastlook.from_transformers(model, processor) as fast:
            logits = trace_logits(fast, QUESTION, images, forced=[0])[0]
            shared = storages([layer.linears for layer in fast._runner.decoder.blocks])
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(own_logits(model, family, images), expected, atol=1e-3, rtol=0)
        new = [module for module in layers.modules() if isinstance(module, Int4Linear)]
        assert len(new) == len(old) == 14
        assert storages([module.linear for module in new]) == shared
    assert not any(reference() for reference in old)


def test_the_state_dict_holds_the_replaced_matrices():
    model, tokenizer = fresh("qwen2")
    expected = own_logits(quantize(model), "qwen2")
    fastlook.from_transformers(model, tokenizer).close()
    plain, _ = fresh("qwen2")
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(own_logits(plain, "qwen2"), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"only": "1.mlp", "axis": 0}, "axis=0"),
        ({"only": "1.mlp", "nbits": 2}, "nbits=2"),
        ({"only": "1.mlp", "group_size": 16}, "group_size=16"),
        ({"only": "1.mlp.gate"}, "up_proj is not quantized"),
    ],
)
def test_other_settings_are_refused_before_anything_changes(settings, complaint):
    model, tokenizer = fresh("llama")
    quantize(quantize(model, only="layers.0."), **settings)
    with pytest.raises(fastlook.LoadError, match=complaint):
        fastlook.from_transformers(model, tokenizer)
    assert not any(isinstance(module, Int4Linear) for module in model.modules())


@pytest.mark.gpu
def test_on_a_gpu():
    model, tokenizer = fresh("qwen2", "cuda", torch.float16)
    expected = own_logits(quantize(model), "qwen2")
    tokens = torch.tensor([[5, 17]], device="cuda")  # few enough for the fused kernel
    with torch.no_grad():
        short = model(tokens).logits.float()
        with fastlook.from_transformers(model, tokenizer) as fast:
            logits = trace_logits(fast, QUESTION, forced=[0])[0]
        assert (model(tokens).logits - short).norm() < 0.02 * short.norm()
    for found in (logits, own_logits(model, "qwen2")):
        assert (found - expected).norm() < 0.02 * expected.norm()
