"""What the document readers' published checkpoints have that the small ones lack."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastlook._bench.presets import PRESETS
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._models.layers.loader import Loader
from fastlook._models.registry import family_of
from fastlook._ops.reference import Ops
from tests.models.loading import CPU, described, load_model, read_json
from tests.models.test_logits import TOLERANCE, WIDE, traced_error
from tests.support.checkpoints import opened, published, tiny_checkpoint
from tests.support.oracle import random_image

PUBLISHED = {
    "GLM-OCR": "glm-ocr",
    "PaddleOCR-VL-1.5": "paddleocr-vl",
    "LightOnOCR-2-1B-bbox-soup": "lighton-ocr-2",
}


class AnyTokenizer:
    def convert_ids_to_tokens(self, ids):
        return str(ids)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_is_its_published_config_and_pages_get_transformers_tokens(name):
    folder, preset = published(name), PRESETS[PUBLISHED[name]]
    images = read_json(folder, "processor_config.json").get("image_processor")
    images = images or read_json(folder, "preprocessor_config.json")
    theirs = family_of(described(read_json(folder, "config.json"), images, tokenizer=AnyTokenizer()))
    ours = family_of(described(preset.config, preset.image_config, tokenizer=AnyTokenizer()))
    # Whether a head is tied also depends on the weights.
    assert replace(ours.decoder, tied_head=False) == replace(theirs.decoder, tied_head=False)
    assert (ours.vision.tower, ours.vision.pixels) == (theirs.vision.tower, theirs.vision.pixels)

    kind = preset.image_config["image_processor_type"] + "Pil"
    processor = getattr(transformers, kind).from_dict({k: v for k, v in images.items() if v is not None})
    for size in [(1654, 2339), (1240, 1754), (333, 47), (2900, 1900)]:
        seen = processor(random_image(*size))
        rows, columns = (
            seen["image_grid_thw"][0][1:]
            if "image_grid_thw" in seen
            else (n // 14 for n in seen["image_sizes"][0])
        )
        assert {each.vision.plan(*size, None, 1).tokens for each in (ours, theirs)} == {
            (rows // 2) * (columns // 2)
        }


def test_lighton_saved_as_mistral3_is_still_lighton(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("lighton_ocr"), tmp_path / "model")
    config = read_json(folder, "config.json") | {"model_type": "mistral3"}
    (folder / "config.json").write_text(json.dumps(config))
    assert (
        traced_error(load_model(open_checkpoint(folder)), tiny_checkpoint("lighton_ocr"), [WIDE]) < TOLERANCE
    )


def test_glms_multi_token_layer_is_passed_over(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("glm_ocr"), tmp_path / "model")
    shapes = {
        "embed_tokens": (320, 128),
        "shared_head.head": (320, 128),
        "eh_proj": (128, 256),
        "enorm": (128,),
    }
    extra = {
        f"model.language_model.layers.2.{name}.weight": torch.ones(shape) for name, shape in shapes.items()
    }
    save_file(
        load_file(tiny_checkpoint("glm_ocr") / "model.safetensors") | extra, folder / "model.safetensors"
    )
    assert traced_error(load_model(open_checkpoint(folder)), tiny_checkpoint("glm_ocr"), None) < TOLERANCE


def test_glms_shards_are_the_halves_of_each_reordered_or_joined_part():
    family, weights = family_of(opened("glm_ocr")), Weights(opened("glm_ocr").weights, CPU, torch.float32)
    loader = Loader(family.body(weights), Ops(CPU, torch.float32))
    whole = family.decoder.load_blocks(loader).blocks[0].linears
    second = family.decoder.shard(2).load_blocks(replace(loader, rank=1, ranks=2)).blocks[0].linears
    for at, sizes in ((0, [128, 64, 64]), (2, [256, 256])):
        assert second[at].weight.equal(
            torch.cat([part.chunk(2)[1] for part in whole[at].weight.split(sizes)])
        )
