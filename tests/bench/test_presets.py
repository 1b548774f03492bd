import io
from itertools import islice

import pytest
import torch
from PIL import Image

from fastlook._bench.presets import PRESETS
from fastlook._bench.random_weights import RandomSource
from fastlook._bench.reference import unfilled_model
from fastlook._bench.workload import FOLLOW_UP, photos
from fastlook._checkpoint.weights import Weights
from fastlook._models.layers.experts import ExpertsConfig
from fastlook._models.layers.loader import Loader
from fastlook._ops.reference import Ops
from fastlook._ops.types import Norm
from tests.prompt.support import builder_for
from tests.support.full_size import FullSize

CPU = torch.device("cpu")
# Parameters, then the reference prompt's image tokens and other tokens.
SIZES = {
    "llava-next-7b": (7_566_747_648, 2340, 20),
    "llava-1.5-7b": (7_063_427_072, 576, 18),
    "smolvlm-256m": (256_484_928, 832, 49),
    "qwen3-vl-8b": (8_767_123_696, 768, 21),
    "qwen3-vl-30b-a3b": (31_070_754_032, 768, 21),
    "qwen3-vl-2b": (2_127_532_032, 768, 21),
    "glm-ocr": (1_107_405_824, 999, 19),
    "paddleocr-vl": (905_601_648, 999, 21),
    "lighton-ocr-2": (1_005_647_872, 999, 19),
    "mistral-small-24b": (24_011_361_280, 1036, 42),
    "qwen2.5-vl-7b": (8_292_166_656, 999, 32),
    "qwen3.5-0.8b": (852_985_920, 768, 21),
    "qwen3.5-9b": (9_409_813_744, 768, 21),
    "qwen3.5-27b": (27_356_728_560, 768, 21),
    "qwen3.6-35b-a3b": (35_107_181_936, 768, 21),
    "gemma-4-e2b": (4_797_113_600, 266, 22),  # without the audio tower
    "gemma-4-e4b": (7_632_344_064, 266, 22),
    "gemma-4-26b-a4b": (25_805_933_872, 266, 22),
    "gemma-4-31b": (31_273_086_512, 266, 22),
}


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_its_models_size_and_transformers_prompt(name):
    full = FullSize(name, CPU)
    checkpoint = full.checkpoint()
    prompt = builder_for(checkpoint).build(full.question, full.photo)
    parameters = unfilled_model(full.folder, torch.device("meta"), torch.bfloat16).num_parameters()
    image_tokens = prompt.media[0].plan.tokens
    assert (parameters, image_tokens, len(prompt.token_ids) - image_tokens) == SIZES[name]
    assert prompt.token_ids == full.oracle_inputs()["input_ids"][0].tolist()
    assert len(checkpoint.tokenizer) == full.preset.text_config["vocab_size"]
    assert len(checkpoint.tokenizer.encode(FOLLOW_UP, add_special_tokens=False)) == 20


def test_photos_differ_and_are_as_large_as_real_ones():
    files = list(islice(photos(), 4))
    images = [Image.open(io.BytesIO(file)) for file in files]
    assert {(image.format, image.size) for image in images} == {("JPEG", (1024, 768))}
    assert len({image.tobytes() for image in images}) == 4
    assert all(150_000 < len(file) < 250_000 for file in files)


def test_random_weights_depend_on_the_name_and_not_on_layout_or_dtype():
    def drawn(name, dtype=torch.bfloat16):
        return RandomSource().tensor(name, (8, 16), CPU, dtype).float()

    weights = drawn("language_model.model.layers.0.mlp.up_proj.weight")
    assert weights.equal(drawn("model.language_model.layers.0.mlp.up_proj.weight", torch.float32))
    assert not weights.equal(drawn("model.language_model.layers.1.mlp.up_proj.weight"))


def test_random_routers_spread_rows_over_experts_that_take_small_steps():
    ops, x = Ops(CPU, torch.float32), torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    loader = Loader(Weights(RandomSource(), CPU, torch.float32, "model.layers.1.mlp."), ops)
    experts = ExpertsConfig(32, 4, 16).load(loader, 256)
    step = experts(ops, x, Norm(torch.ones(256), 1e-6), torch.zeros_like(x))
    assert len(experts.mixture.views) == 32
    assert 0.05 < step.std() < 0.4
