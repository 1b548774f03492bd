"""What is particular to a mixture of experts. The tests of every family cover the rest."""

from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.gemma4 import modeling_gemma4 as gemma
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock

import fastlook
from fastlook._bench.presets import PRESETS
from fastlook._checkpoint.sources import TensorSource
from fastlook._checkpoint.weights import Weights
from fastlook._engine.model import load_checkpoint
from fastlook._models.layers.experts import ExpertsConfig
from fastlook._models.layers.loader import Loader
from fastlook._models.registry import family_of
from fastlook._ops.cpu import CpuOps
from fastlook._ops.reference import Ops
from fastlook._ops.types import Norm
from fastlook._quant.scheme import Scheme
from fastlook._runtime.memory import GIB, plan_memory
from tests.checkpoint.folders import edit_json, gap, logits, tensors_of
from tests.models.loading import CPU, described, load_model, read_json
from tests.quant.packing import copy_with
from tests.support.checkpoints import opened, published, tiny_checkpoint

COUNT, TOP, HIDDEN, WIDTH = 5, 2, 64, 32
QWEN = ExpertsConfig(COUNT, TOP, WIDTH, shared_width=48)
GEMMA = ExpertsConfig(COUNT, TOP, WIDTH, activation="gelu_tanh", scaled=True)


def randomized(module):
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(*((1, 0.3) if parameter.ndim == 1 else (0, parameter.shape[-1] ** -0.5)))
    return module


def qwens_layer(hidden=HIDDEN):
    """Its tensors, an input, the norm before it, and transformers' result."""
    sizes = {"num_experts": COUNT, "num_experts_per_tok": TOP, "moe_intermediate_size": WIDTH}
    config = transformers.Qwen3_5MoeTextConfig(
        hidden_size=hidden, shared_expert_intermediate_size=48, **sizes
    )
    block, x = randomized(Qwen3_5MoeSparseMoeBlock(config)), torch.randn(9, hidden)
    return (
        block.state_dict(),
        x,
        Norm(torch.ones(hidden), 1e-6),
        block(x.div(x.square().mean(1, True).sqrt())[None])[0],
    )


def gemmas_layer():
    sizes = {"num_experts": COUNT, "top_k_experts": TOP, "moe_intermediate_size": WIDTH}
    config = transformers.Gemma4TextConfig(hidden_size=HIDDEN, **sizes)
    parts = {"router": gemma.Gemma4TextRouter(config), "experts": gemma.Gemma4TextExperts(config)}
    layer = randomized(torch.nn.ModuleDict(parts | {"norm": gemma.Gemma4RMSNorm(HIDDEN)}))
    x = torch.randn(9, HIDDEN)
    _, weights, chosen = layer.router(x)
    return layer.state_dict(), x, Norm(layer.norm.weight, 1e-6), layer.experts(layer.norm(x), chosen, weights)


def error_of(config, tensors, x, norm, expected, ops=Ops, ranks=1, **faults):
    ops, total = ops(CPU, torch.float32), torch.zeros_like(x)
    source = TensorSource({f"mlp.{name}": tensor for name, tensor in tensors.items()})
    config = replace(config, width=config.width // ranks, shared_width=config.shared_width // ranks)
    for rank in range(ranks):
        loader = Loader(Weights(source, CPU, torch.float32, "mlp."), ops, rank=rank, ranks=ranks)
        total = ops.experts(x, replace(config.load(loader, x.shape[1]).mixture, **faults), norm, total)
    return gap(total, expected)


@pytest.mark.parametrize("way", [{}, {"ops": CpuOps}, {"ranks": 2}], ids=str)
def test_a_layer_matches_transformers(way):
    assert error_of(QWEN, *qwens_layer(), **way) < 1e-4
    assert error_of(GEMMA, *gemmas_layer(), **way) < 1e-4


@pytest.mark.parametrize("hidden", [WIDTH, 2 * WIDTH, 3 * WIDTH])  # a square does not show its orientation
def test_experts_are_read_transposed_or_one_by_one(hidden):
    tensors, *rest = qwens_layer(hidden)
    gate_up, down = tensors.pop("experts.gate_up_proj"), tensors.pop("experts.down_proj")
    stacks = dict(zip(("gate", "up", "down"), (*gate_up.chunk(2, dim=1), down), strict=True))
    for experts in (
        {"experts.gate_up_proj": gate_up, "experts.down_proj": down},
        {"experts.gate_up_proj": gate_up.mT, "experts.down_proj": down.mT},
        {f"experts.{n}.{kind}_proj.weight": each[n] for kind, each in stacks.items() for n in range(COUNT)},
    ):
        assert error_of(QWEN, tensors | experts, *rest) < 1e-4


def test_planted_faults_fail():
    tensors, *rest = qwens_layer()
    assert error_of(QWEN, tensors, *rest, renormalize=False) > 0.01
    assert error_of(QWEN, tensors | {"shared_expert_gate.weight": torch.zeros(1, HIDDEN)}, *rest) > 0.01
    swapped = tensors["experts.gate_up_proj"].roll(WIDTH, 1)
    assert error_of(QWEN, tensors | {"experts.gate_up_proj": swapped}, *rest) > 0.01
    for fault in ({"scales": None}, {"router_gains": None}, {"activation": "silu"}):
        assert error_of(GEMMA, *gemmas_layer(), **fault) > 0.01


def test_an_adapter_is_merged_into_experts_or_refused_by_name(tmp_path):
    torch.manual_seed(0)
    tensors, down, up = tensors_of("qwen3_moe"), 0.1 * torch.randn(4, 128), torch.randn(64, 4)
    modules, factors = [f"model.layers.1.mlp.experts.{n}.up_proj" for n in range(6)], {}
    for module in modules:
        tensors[f"{module}.weight"] += 2 * up @ down
        factors |= {f"{module}.lora_A.weight": down.clone(), f"{module}.lora_B.weight": up.clone()}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", lora_alpha=8)
    base, merged = tiny_checkpoint("qwen3_moe"), logits(copy_with("qwen3_moe", tmp_path / "merged", tensors))
    assert gap(logits(base, adapter=tmp_path), merged) < 1e-3 < gap(logits(base), merged) / 10

    with pytest.raises(fastlook.LoadError, match=r"experts\.\d\.up_proj"):  # whose experts are fused
        logits(tiny_checkpoint("qwen3_vl_moe"), adapter=tmp_path)
    edit_json(tmp_path / "adapter_config.json", target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(fastlook.LoadError, match=r"target_parameters.*merge_and_unload"):
        logits(base, adapter=tmp_path)


def test_a_token_reads_only_its_experts():
    with load_model(opened("qwen3_moe")) as model:
        attention, dense, router, expert, head = 128 * 384, 3 * 128 * 256, 8 * 128, 3 * 128 * 64, 320 * 128
        assert model._runner.decoder.weight_bytes == 4 * (2 * attention + dense + router + 2 * expert + head)


def large_model():
    preset = PRESETS["qwen3-vl-30b-a3b"]
    return described(preset.config, preset.image_config)


def test_the_preset_is_the_published_model():
    folder = published("Qwen3-VL-30B-A3B-Instruct")
    settings = (read_json(folder, name) for name in ("config.json", "preprocessor_config.json"))
    real = described(*settings, weights=TensorSource({"lm_head.weight": torch.zeros(1)}))
    assert family_of(real).decoder == family_of(large_model()).decoder


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(monkeypatch):
    monkeypatch.setattr("fastlook._runtime.memory.measure_memory", lambda *_: (23 * GIB, GIB))
    with pytest.raises(fastlook.LoadError, match=r'would fit: quantize="int4"'):
        load_checkpoint(large_model(), device="cpu", dtype="bfloat16", ops=Ops)


def test_the_plan_leaves_room_to_load_a_layers_experts():
    def plan(allowed):
        sizes = {"itemsize": 2, "context": 256, "allowed": allowed, "overhead": 0, "chunk_sizes": (256,)}
        family = family_of(large_model())
        return plan_memory(family, scheme=Scheme("int4"), fill=False, reads_host_memory=True, **sizes)

    running = plan(23 * GIB).first_bytes
    with pytest.raises(fastlook.LoadError, match="needs"):
        plan(running + GIB // 2)
    assert plan(running + 3 * GIB // 2).context == 256
