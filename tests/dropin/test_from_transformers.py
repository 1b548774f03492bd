import re

import pytest
import torch
import transformers

import fastlook
from fastlook._models.layers.experts import Experts
from fastlook._quant.concat import stack_dense
from tests.dropin.in_memory import QUESTION, fresh, own_logits, storages
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image, reference_logits
from tests.support.recipes import FAMILIES, VISION_FAMILIES
from tests.support.tracing import trace_logits

FORCED = [5, 17, 101, 42]


def images_for(family):
    return [random_image(150, 90)] if family in VISION_FAMILIES else None


def copied_bytes(fast, model):
    """The decoder's bytes that are not the model's own, and all of its bytes."""
    own, held = storages(list(model.parameters())), storages(fast._runner.decoder)
    return sum(size for address, size in held.items() if address not in own), sum(held.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_and_the_model_is_unharmed(family):
    (model, processor), images = fresh(family), images_for(family)
    before, config = own_logits(model, family, images), model.config.to_json_string()
    with fastlook.from_transformers(model, processor) as fast:
        logits = trace_logits(fast, QUESTION, images, forced=FORCED)
        copied, total = copied_bytes(fast, model)
        parts = [part for block in fast._runner.decoder.blocks for part in block.parts]
        routers = sum(part.mixture.router.nbytes for part in parts if isinstance(part, Experts))  # are padded
    expected = reference_logits(tiny_checkpoint(family), QUESTION, images, forced=FORCED)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    reordered = sum(
        p.nbytes for name, p in model.named_parameters() if re.search("self_attn.[qkv]_proj", name)
    )
    assert (
        copied - routers - reordered * (family == "glm_ocr") < total / 200
    )  # rotary frequencies and stacked biases
    torch.testing.assert_close(own_logits(model, family, images), before, atol=1e-5, rtol=0)
    assert model.config.to_json_string() == config


@pytest.mark.parametrize("family", ["llava_next", "smolvlm", "qwen3_vl"])
def test_every_matrix_is_shared_with_the_model(family):
    model, processor = fresh(family)
    size = sum(storages(list(model.parameters())).values())
    with fastlook.from_transformers(model, processor) as fast:
        engine = storages([fast._runner.decoder, fast._runner.media.encode])
    assert sum(storages(list(model.parameters())).values()) == size
    unused = ("encoder.layers.2.",) if family == "llava_next" else ()  # past the layer that LLaVA reads
    matrices = {
        name: layer.weight.untyped_storage().data_ptr()
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and not any(part in name for part in unused)
    }
    assert len(matrices) > 20
    assert [name for name, address in matrices.items() if address not in engine] == []


def test_the_model_still_trains_and_saves_and_can_be_taken_twice(tmp_path):
    model, tokenizer = fresh("llama")
    with torch.inference_mode(), fastlook.from_transformers(model, tokenizer) as fast:
        first = fast.generate(QUESTION, max_tokens=8).token_ids
    addresses = storages(list(model.parameters()))
    with fastlook.from_transformers(model, tokenizer) as fast:
        assert fast.generate(QUESTION, max_tokens=8).token_ids == first
    assert storages(list(model.parameters())) == addresses

    tokens = torch.tensor([FORCED])
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_model_made_in_inference_mode_is_taken():
    tiny, tokenizer = fresh("qwen2")
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_config(tiny.config)
        model.load_state_dict(tiny.state_dict())
    with fastlook.from_transformers(model, tokenizer) as fast:
        logits = trace_logits(fast, QUESTION, forced=[0])[0]
    torch.testing.assert_close(logits, own_logits(tiny, "qwen2"), atol=1e-3, rtol=0)


def test_only_consecutive_rows_are_stacked_without_a_copy():
    whole = torch.arange(40.0).view(10, 4)
    view = stack_dense([whole[1:3], whole[3:8]])
    assert torch.equal(view, whole[1:8]) and view.data_ptr() == whole[1].data_ptr()
    for parts in ([whole[3:], whole[:3]], [whole[:2], whole[3:]], [whole[:5], whole.clone()[5:]]):
        assert torch.equal(stack_dense(parts), torch.cat(parts))
        assert stack_dense(parts).untyped_storage().data_ptr() != whole.data_ptr()


def test_what_cannot_be_used_is_refused_with_a_remedy():
    model, processor = fresh("llava")
    with pytest.raises(fastlook.InputError, match=r"fastlook\.load"):
        fastlook.from_transformers("a/name", processor)
    with pytest.raises(fastlook.InputError, match="processor or fast tokenizer"):
        fastlook.from_transformers(model, None)
    with pytest.raises(fastlook.InputError, match="not only its tokenizer"):
        fastlook.from_transformers(model, processor.tokenizer)
    model.lm_head.to("meta")
    with pytest.raises(fastlook.LoadError, match="on cpu, meta"):
        fastlook.from_transformers(model, processor)
    model.lm_head.weight = torch.nn.Parameter(torch.zeros(320, 128, dtype=torch.int8), requires_grad=False)
    with pytest.raises(fastlook.LoadError, match="lm_head is a quantized"):
        fastlook.from_transformers(model, processor)


def test_an_unmerged_adapter_is_refused():
    peft = pytest.importorskip("peft")
    model, tokenizer = fresh("llama")
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(fastlook.LoadError, match="merge_and_unload"):
        fastlook.from_transformers(tuned, tokenizer)
    with fastlook.from_transformers(tuned.merge_and_unload(), tokenizer) as fast:
        assert len(fast.generate(QUESTION, max_tokens=2, ignore_eos=True).token_ids) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "llava_next", "qwen3_vl"])
def test_on_a_gpu(family):
    (model, processor), images = fresh(family, "cuda", torch.float16), images_for(family)
    with fastlook.from_transformers(model, processor) as fast:
        logits = trace_logits(fast, QUESTION, images, forced=FORCED)
        copied, total = copied_bytes(fast, model)
    expected = reference_logits(tiny_checkpoint(family), QUESTION, images, forced=FORCED)
    assert (logits - expected).norm() < 0.02 * expected.norm()
    assert (own_logits(model, family, images) - expected[0]).norm() < 0.02 * expected[0].norm()
    assert copied < total / 100
