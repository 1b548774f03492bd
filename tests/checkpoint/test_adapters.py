import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastlook import FastlookWarning, LoadError
from fastlook._checkpoint.loader import open_checkpoint
from tests.checkpoint import llava_layouts as layouts
from tests.checkpoint.folders import FORCED, IMAGES, QUESTION, copy_of, edit_json, gap, logits
from tests.support.adapters import save_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import reference_inputs, with_forced
from tests.support.tokens import VOCAB_SIZE, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error:adapter_config.json")
ATTENTION = ["q_proj", "v_proj"]


def train(family, folder, **settings):
    """Saves an adapter with random weights, and returns PEFT's own logits with it, unmerged."""
    model = save_adapter(family, folder, **{"target_modules": ATTENTION} | settings)
    sees = hasattr(model.config, "vision_config")
    inputs = reference_inputs(tiny_checkpoint(family), QUESTION, IMAGES if sees else None)
    with torch.no_grad():
        return model(**with_forced(inputs, FORCED)).logits[0, -len(FORCED) :]


def rename_tensors(folder, rename):
    tensors = load_file(folder / "adapter_model.safetensors")
    (folder / "adapter_model.safetensors").unlink()
    torch.save({rename(name): tensor for name, tensor in tensors.items()}, folder / "adapter_model.bin")


CASES = {
    **{
        family: (family, {"target_modules": "all-linear"})
        for family in ("llama", "llava_next", "smolvlm", "llava_onevision", "qwen2_5_vl", "qwen3_vl")
    },
    **{
        name: (name, {"target_modules": "all-linear"})
        for name in ("glm_ocr", "paddleocr_vl", "qwen3_5", "gemma4", "gemma4_unified")
    },
    "rsLoRA": ("llama", {"use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"^model.layers.1.*q_proj": 20}}),
    **{name: ("llama", {"init_lora_weights": name}) for name in ("orthogonal", "mica", "nora")},
    "DoRA": ("qwen2", {"use_dora": True, "target_modules": "all-linear"}),
    "biases": ("qwen2", {"bias": "all"}),
    "saved modules": ("llava", {"modules_to_save": ["multi_modal_projector", "lm_head"]}),
    "convolution": ("llava", {"target_modules": ["patch_embedding"], "use_dora": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied head": ("qwen3", {"target_modules": ["lm_head"]}),
    "tied embeddings": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "tied head of a vision model": ("qwen3_vl", {"modules_to_save": ["lm_head"]}),
    "kept tied": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied, low rank": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_matches_peft(case, tmp_path):
    family, settings = CASES[case]
    expected = train(family, tmp_path, **settings)
    assert gap(logits(tiny_checkpoint(family), adapter=tmp_path), expected) < 1e-3
    assert gap(logits(tiny_checkpoint(family)), expected) > 1e-2


def test_an_adapter_brings_its_new_tokens_and_template(tmp_path):
    expected = train("llama", tmp_path, vocab_size=VOCAB_SIZE + 8)
    assert gap(logits(tiny_checkpoint("llama"), adapter=tmp_path), expected) < 1e-3
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "<new>"
    tokenizer.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tiny_checkpoint("llama"), adapter=tmp_path)
    assert (checkpoint.chat_template, checkpoint.tokenizer.encode("<new>")[-1]) == (
        "<new>",
        len(tokenizer) - 1,
    )


def test_an_adapter_from_an_older_transformers(tmp_path):
    expected = train("llava", tmp_path)
    rename_tensors(
        tmp_path,
        lambda name: name.replace("model.model.language_model", "model.language_model.model").replace(
            "model.model.vision_tower.encoder", "model.vision_tower.vision_model.encoder"
        ),
    )
    assert gap(logits(tiny_checkpoint("llava"), adapter=tmp_path), expected) < 1e-3


@pytest.mark.parametrize("base_sees", [False, True])
def test_an_adapter_from_the_original_llava_code(base_sees, tmp_path):
    """It holds the trained projector and the flat config, and its base may be a plain language model."""
    adapter = tmp_path / "adapter"
    expected = train("llava", adapter, target_modules=r".*language_model.*_proj")
    rename_tensors(adapter, lambda name: name.replace("language_model.", ""))
    projector = layouts.projector_tensors("llava", "base_model.model.model.")
    torch.save(projector, adapter / "non_lora_trainables.bin")
    edit_json(adapter / "config.json", **layouts.flat_settings("llava", tmp_path / "clip"))
    if base_sees:
        base = layouts.save_original("llava", tmp_path)
        for shard in base.glob("*.bin"):
            torch.save({name: t * ("projector" not in name) for name, t in torch.load(shard).items()}, shard)
    else:
        base = layouts.save_llm("llava", tmp_path)
        layouts.save_tower("llava", tmp_path)
    assert gap(logits(base, adapter=adapter), expected) < 1e-3


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    train("llama", folder)
    return folder


def test_an_adapter_is_merged_before_quantization(adapter, tmp_path):
    merged = copy_of("llama", tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    tensors = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().state_dict()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, merged / "model.safetensors")
    result = logits(tiny_checkpoint("llama"), adapter=adapter, quantize="int8")
    assert gap(result, logits(merged, quantize="int8")) < gap(result, logits(merged)) / 5


@pytest.mark.parametrize(
    "settings",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "astra"},
        {"init_lora_weights": "next year's"},
        {"kasa_config": {"beta": 1}},
        {"use_bdlora": {"nblocks": 2}},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [1]},
        {"alpha_pattern": {"(": 1}},
    ],
    ids=min,
)
def test_what_cannot_be_merged_is_refused_by_name(settings, adapter, tmp_path):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", **settings)
    with pytest.raises(LoadError, match=min(settings)):
        open_checkpoint(tiny_checkpoint("llama"), adapter=tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layers.1.", "layers.7.", r"layers\.7\..* does not have"),
        ("0.self_attn.q_proj.lora_A", "0.self_attn.k_proj.lora_A", "lacks a matching lora_A and lora_B"),
        ("1.self_attn.v_proj.lora_A.weight", "1.self_attn.v_proj.lora_E", r"lora_E'.* does not have"),
        ("v_proj", "o_proj", "trained on another model"),
    ],
)
def test_no_tensor_of_an_adapter_is_dropped(old, new, message, adapter, tmp_path):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    rename_tensors(tmp_path, lambda name: name.replace(old, new))
    with pytest.raises(LoadError, match=message):
        logits(tiny_checkpoint("llama"), adapter=tmp_path)


def test_a_model_and_an_adapter_in_each_others_places(adapter):
    with pytest.raises(LoadError, match=r"is an adapter. Load .*tiny-llama, and pass this one as `adapter`"):
        open_checkpoint(adapter)
    with pytest.raises(LoadError, match=r"has no adapter_config\.json"):
        open_checkpoint(tiny_checkpoint("llama"), adapter=tiny_checkpoint("llama"))


def test_a_quantized_base_is_refused(adapter, tmp_path):
    base = copy_of("llama", tmp_path)
    edit_json(base / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    with pytest.raises(LoadError, match="stored quantized"):
        open_checkpoint(base, adapter=adapter)


def test_a_setting_of_a_later_peft_is_named(adapter, tmp_path):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", use_novelty=True, unused_config=None)
    with pytest.warns(FastlookWarning, match="sets use_novelty=True, which"):
        open_checkpoint(tiny_checkpoint("llama"), adapter=tmp_path)
