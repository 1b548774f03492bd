"""Real weights, and real preprocessing at full size."""

import pytest
import torch
from PIL import Image, ImageDraw

from fastlook._checkpoint.loader import open_checkpoint
from fastlook._models.registry import family_of
from fastlook._models.vision.pixels import PatchEmbedding
from fastlook._ops.reference import Ops
from tests.models.loading import CPU, load_model, pixels_of
from tests.support.oracle import reference_inputs, reference_model, reference_tokens

pytestmark = pytest.mark.hub

SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def forget_the_reference_weights():
    yield
    reference_model.cache_clear()


def text_scan():
    """Small black print, on which resizing filters differ the most."""
    page = Image.new("RGB", (850, 600), "white")
    draw = ImageDraw.Draw(page)
    draw.text((40, 20), "INVOICE 4711", "black", font_size=90)
    for line in range(28):
        draw.text(
            (40, 150 + 15 * line),
            f"Item {line}: {line * 37 % 91} boxes of washers. " * 4,
            "black",
            font_size=12,
        )
    return page


def test_the_pixels_of_a_text_scan():
    scan, vision, ops = text_scan(), family_of(open_checkpoint(SMOLVLM)).vision, Ops(CPU, torch.float32)
    tiles = vision.tiles(ops, pixels_of(scan), vision.plan(*scan.size, None, 1))
    rows = PatchEmbedding(ops, torch.zeros(8, 3, 16, 16), vision.pixels).rows(tiles)
    expected = reference_inputs(SMOLVLM, "", [scan])["pixel_values"][0]
    expected = expected.view(13, 3, 32, 16, 32, 16).permute(0, 2, 4, 3, 5, 1).reshape(rows.shape)
    assert (rows - expected).abs().max() * 127.5 < 0.001  # in levels of 255


def test_smolvlm_gives_transformers_greedy_tokens():
    question, banner = "What is written here?", text_scan().crop((0, 0, 850, 300))
    with load_model(open_checkpoint(SMOLVLM)) as model:
        answer = model.generate(question, [banner], max_tokens=12, temperature=0, max_image_tokens=192)
        full_detail = model._prompts.build(question, [banner]).token_ids
    assert "washers" in answer.text
    two_tiles = {"size": {"longest_edge": 1024}}
    assert answer.token_ids == reference_tokens(SMOLVLM, question, [banner], max_tokens=12, **two_tiles)
    assert full_detail == reference_inputs(SMOLVLM, question, [banner])["input_ids"][0].tolist()


def test_smollm_gives_transformers_greedy_tokens():
    question = "What is the capital of France?"
    with load_model(open_checkpoint(SMOLLM)) as model:
        answer = model.generate(question, max_tokens=16, temperature=0)
    assert "Paris" in answer.text
    assert answer.token_ids == reference_tokens(SMOLLM, question, max_tokens=16)
