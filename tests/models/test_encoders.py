"""Pixels in, features out."""

import weakref
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastlook._checkpoint.sources import TensorSource
from fastlook._checkpoint.weights import Weights, WeightSource
from fastlook._models.families import llava
from fastlook._models.family import finish
from fastlook._models.registry import family_of
from fastlook._models.vision import native_tower, pixels, tile_tower, transformer
from fastlook._ops.graphs import GraphPool
from fastlook._ops.reference import Ops
from tests.models.loading import CPU, FULL_SIZE, full_size, load_encoder, pixels_of, vision_of
from tests.support.checkpoints import opened, tiny_checkpoint
from tests.support.oracle import random_image, reference_inputs, reference_model
from tests.support.recipes import VISION_FAMILIES

PHOTO = random_image(250, 170)
OPS = Ops(CPU, torch.float32)


def reference_features(family, image, **image_options):
    folder = tiny_checkpoint(family)
    inputs = reference_inputs(folder, "", [image], **image_options)
    with torch.inference_mode():
        embeddings = reference_model(folder)(**inputs, output_hidden_states=True).hidden_states[0]
    return embeddings[inputs["input_ids"] == vision_of(family).image_token_id]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_awkward_shapes_give_transformers_features(family):
    encode = load_encoder(opened(family))
    least = (1, 29) if family == "mistral3" else (1, 1)  # there transformers fails on an image of one token
    for size in [(161, 184), (342, 304), least, (31, 639), (400, 7)]:
        image = random_image(*size)
        torch.testing.assert_close(encode(image)[0], reference_features(family, image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_any_shape_under_any_cap_gives_the_planned_rows(family):
    encode, vision = load_encoder(opened(family)), vision_of(family)
    for size in [(1, 1), (313, 1), (3, 200), (20000, 1), (1, 20000), (390, 5000)]:
        image = Image.new("RGB", size, "teal")
        for cap, images in [(None, 1), (1, 1), (30, 1), (None, 2)]:
            features = encode(image, cap, images)
            assert features.shape == (vision.depth, vision.plan(*size, cap, images).tokens, 128)
            assert features.isfinite().all()


def test_one_tile_of_smolvlm_is_transformers_unsplit_image():
    expected = reference_features("smolvlm", PHOTO, do_image_splitting=False)
    torch.testing.assert_close(load_encoder(opened("smolvlm"))(PHOTO, 4)[0], expected, atol=1e-4, rtol=0)


def test_a_cap_on_qwen_is_transformers_max_pixels():
    expected = reference_features(
        "qwen2_5_vl", PHOTO, size={"shortest_edge": 3136, "longest_edge": 20 * 28**2}
    )
    torch.testing.assert_close(load_encoder(opened("qwen2_5_vl"))(PHOTO, 20)[0], expected, atol=1e-4, rtol=0)


def test_cutting_a_strip_short_keeps_its_middle(monkeypatch):
    strip = Image.new("RGB", (3001, 10), "black")
    ImageDraw.Draw(strip).rectangle((1497, 0, 1501, 4), "white")
    vision = vision_of("llava")
    cut = vision.tiles(OPS, pixels_of(strip), None).float()
    monkeypatch.setattr(llava, "_LONGEST_STRIP", 1000)
    whole = vision.tiles(OPS, pixels_of(strip), None).float()
    assert whole.mean() > 50 and (cut - whole).abs().mean() < 3


def test_a_huge_image_is_padded_like_a_small_one(monkeypatch):
    settings, image = vision_of("llava").pixels, pixels_of(random_image(600, 300))
    exact = pixels.pad_into_square(OPS, image, 60, settings).float()
    monkeypatch.setattr(pixels, "_LARGEST_SQUARE", 100)
    assert (pixels.pad_into_square(OPS, image, 60, settings) - exact).abs().mean() < 0.5


@pytest.mark.parametrize("family", ["llava_next", "smolvlm", "qwen2_5_vl", "qwen3_vl"])
def test_working_in_turns_changes_nothing(family, monkeypatch):
    encode = load_encoder(opened(family))
    at_once = encode(PHOTO)
    for module in (transformer, tile_tower, native_tower):
        monkeypatch.setattr(module, "GROUP_ROWS", 40)
    torch.testing.assert_close(encode(PHOTO), at_once, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_pictures_that_are_encoded_together_get_their_own_features(family):
    vision, images = vision_of(family), [PHOTO, random_image(60, 130), random_image(20, 20)]
    encoder = vision.load(Weights(opened(family).weights, CPU, torch.float32), OPS)
    together = finish(encoder([(np.array(image), vision.plan(*image.size, None, 1)) for image in images]))
    for image, features in zip(images, together, strict=True):
        torch.testing.assert_close(features, load_encoder(opened(family))(image), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["llava_next", "smolvlm"])
def test_many_tiles_are_replayed_in_groups_that_share_their_output(family, monkeypatch):
    at_once, sizes, outputs = load_encoder(opened(family))(PHOTO), [], {}

    def replay(name, function, x):
        result = function(x)
        sizes.append(len(x))
        return outputs.setdefault(x.shape, torch.empty_like(result)).copy_(result)

    ops = Ops(CPU, torch.float32)
    ops.graphs, ops.replay = [], replay
    monkeypatch.setattr(tile_tower, "_MOST_REPLAYED_ROWS", 2 * vision_of(family).tower.tile_rows)
    replayed = load_encoder(opened(family), ops=lambda *_: ops)(PHOTO)
    assert max(sizes) == 2 and sizes.count(2) > 1
    torch.testing.assert_close(replayed, at_once, atol=1e-5, rtol=0)


def test_a_residual_stream_beyond_float16_gives_the_right_features(monkeypatch):
    tensors = load_file(tiny_checkpoint("qwen2_5_vl") / "model.safetensors")
    tensors["visual.blocks.2.mlp.down_proj.weight"] *= 60_000
    checkpoint = replace(opened("qwen2_5_vl"), weights=TensorSource(tensors))
    exact = load_encoder(checkpoint)(PHOTO)
    torch.testing.assert_close(
        load_encoder(checkpoint, torch.float16)(PHOTO).float(), exact, atol=0.03, rtol=0
    )
    monkeypatch.setattr(native_tower, "FLOAT16_GAIN", 1.0)
    assert not load_encoder(checkpoint, torch.float16)(PHOTO).isfinite().all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_half_precision_stays_close(family, dtype, tolerance):
    exact, half = load_encoder(opened(family))(PHOTO), load_encoder(opened(family), dtype)(PHOTO)
    assert half.dtype == dtype
    assert (half - exact).norm() < tolerance * exact.norm()


class LiveBytes(TorchDispatchMode):
    """Counts the memory of the tensors made under it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not any(tensor.untyped_storage() is x for x in given):
                storage = tensor.untyped_storage()
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_weight_bytes_is_what_loading_keeps(family):
    vision = vision_of(family)
    with LiveBytes() as loading:
        encoder = vision.load(Weights(opened(family).weights, CPU, torch.float32), OPS)
    assert loading.now == pytest.approx(vision.weight_bytes(4), abs=100)  # a few constants
    del encoder
    assert loading.now == 0


class DatalessOps(Ops):
    def place_pixels(self, pixels):
        return self.source  # made before the count begins, as on a host

    def upload(self, values):
        return torch.from_numpy(values.copy()).to(self.device)

    def resize(self, pixels, width, height, kind):
        return torch.empty(height, width, 3, dtype=torch.uint8, device=self.device)

    def attend_patches(self, queries, keys, values):
        return queries.new_empty(queries.shape)  # all that a fused kernel allocates

    def attend_windows(self, queries, keys, values, sizes):
        return queries.new_empty(queries.shape)


class DatalessSource(WeightSource):
    def has(self, name):
        return True

    def tensor(self, name, shape, device, dtype):
        return torch.empty(shape, device=device, dtype=dtype)


@pytest.mark.parametrize("family", FULL_SIZE)
def test_full_size_encoders_keep_to_working_bytes_and_read_nothing_back(family):
    """The meta device holds no values, so whatever would wait for one raises."""
    vision, meta = family_of(full_size(family)).vision, torch.device("meta")
    encoder = vision.load(Weights(DatalessSource(), meta, torch.bfloat16), DatalessOps(meta, torch.bfloat16))
    DatalessOps.source = torch.empty(4000, 4032, 3, dtype=torch.uint8, device=meta)
    for cap in (2000, 20000):
        with LiveBytes() as encoding:
            finish(encoder([(np.zeros((1, 1, 3), np.uint8), vision.plan(4032, 4000, cap, 1))]))
        assert 0 < encoding.peak <= vision.working_bytes(cap, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_tuned_encoder_matches_and_never_waits(family):
    from fastlook._ops.cuda import CudaOps

    encode = load_encoder(opened(family), torch.float16, torch.device("cuda", 0), CudaOps)
    encode(random_image(100, 90))
    torch.cuda.set_sync_debug_mode("error")
    try:
        features = encode(PHOTO)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    exact = load_encoder(opened(family))(PHOTO)
    assert (features.cpu() - exact).norm() < 0.004 * exact.norm()


def test_only_a_size_that_keeps_coming_is_replayed_and_few_are_kept(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", Mock)
    ops, replayed = Ops(CPU, torch.float32), []
    ops.graphs = graphs = GraphPool(CPU, 100)
    graphs.capture = lambda key, *_: replayed.append(key) or graphs._captured.setdefault(key, None)
    encode, pictures = (
        load_encoder(opened("qwen3_vl"), ops=lambda *_: ops),
        [random_image(64 * n, 64) for n in range(1, 6)],
    )
    expected = [encode(picture) for picture in pictures * 3][:5]
    assert not replayed
    for picture, features in zip(pictures, expected, strict=True):
        assert all(torch.equal(encode(picture), features) for _ in range(3))
    assert len(set(replayed)) == 5 and list(graphs._captured) == list(dict.fromkeys(replayed))[2:]
