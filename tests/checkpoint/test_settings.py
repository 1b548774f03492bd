"""Every saved setting is followed, harmless, or named in a warning."""

import re

import pytest
import transformers
from safetensors.torch import save_file

import fastlook
from fastlook import FastlookWarning, LoadError
from fastlook._checkpoint.generation import sampling_defaults
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._models.registry import family_of
from tests.checkpoint.folders import FORCED, QUESTION, copy_of, edit_json, gap, logits, read_json, tensors_of
from tests.models.loading import described
from tests.support.checkpoints import published, tiny_checkpoint
from tests.support.command import run
from tests.support.oracle import random_image, reference_logits, reference_tokens

pytestmark = pytest.mark.filterwarnings("error:.*does not follow", "ignore:The model wrote")


def with_head(family, folder, changed_rows):
    folder, tensors = copy_of(family, folder), tensors_of(family)
    head = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name).clone()
    head[changed_rows] *= -1
    save_file(tensors | {"lm_head.weight": head}, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", ["qwen3", "qwen3_vl"])
def test_a_stored_head_wins_over_tying_if_one_row_differs(family, tmp_path):
    folder = with_head(family, tmp_path, [77])
    images = [random_image(130, 70)] if family == "qwen3_vl" else None
    expected = reference_logits(folder, QUESTION, images, forced=FORCED)
    assert gap(logits(folder), expected) < 1e-3 < gap(logits(tiny_checkpoint(family)), expected)


def test_a_stored_copy_of_the_embeddings_stays_tied(tmp_path):
    assert family_of(open_checkpoint(with_head("qwen3", tmp_path, []))).decoder.tied_head


def test_a_stored_head_survives_quantizing(tmp_path):
    folder = with_head("qwen3", tmp_path, slice(None))
    assert run("quantize", folder, tmp_path / "int8", "--to", "int8").status == 0
    assert not read_json(tmp_path / "int8/config.json")["tie_word_embeddings"]
    assert gap(logits(tmp_path / "int8"), logits(folder)) < gap(logits(folder), -logits(folder)) / 20


def test_generation_settings_are_followed_as_transformers_follows_them(tmp_path):
    folder = copy_of("llama", tmp_path)
    plain = reference_tokens(tiny_checkpoint("llama"), QUESTION, max_tokens=6)
    settings = {"suppress_tokens": [plain[1], 10**6], "bad_words_ids": [[plain[0]]], "max_new_tokens": 6}
    edit_json(folder / "generation_config.json", **settings)
    expected = reference_tokens(folder, QUESTION, max_tokens=6)
    with fastlook.load(folder, device="cpu", dtype="float32") as model:
        answer = model.generate(QUESTION, logit_bias={3: -1})  # a caller's biases are added to them
        assert list(answer.token_ids) == expected != plain
        assert len(model.generate(QUESTION, max_tokens=8, ignore_eos=True).token_ids) == 8
    edit_json(folder / "generation_config.json", stop_strings=[answer.text[2:]])
    with fastlook.load(folder, device="cpu", dtype="float32") as model:
        assert model.generate(QUESTION).text == answer.text[:2]


# They choose how transformers runs or what it returns, or act only beside a setting that is warned of.
HARMLESS = re.compile(
    r"(pad|bos|eos|decoder_start)_token_id|max_length|num_return_sequences|output_.*|return_dict_in_generate"
    r"|.*cache.*|.*compile.*|.*assistant.*|use_mtp|speculation_type|target_lookbehind|prompt_lookup_num_tokens"
    r"|max_matching_ngram_size|continuous_batching_config|low_memory|prefill_chunk_size|renormalize_logits"
    r"|remove_invalid_values|early_stopping|length_penalty|diversity_penalty|_.*|transformers_version"
)


@pytest.mark.parametrize(
    "key", [key for key in transformers.GenerationConfig().to_dict() if not HARMLESS.fullmatch(key)]
)
def test_every_generation_setting_is_followed_or_named(key):
    sampling = {"do_sample": key != "do_sample"}
    value = {"suppress_tokens": [7], "bad_words_ids": [[7, 8]]}.get(key, 7)
    try:
        assert sampling_defaults(sampling | {key: value}) != sampling_defaults(sampling)
    except FastlookWarning as warning:
        assert f"{key}={value}" in str(warning)


def test_settings_that_do_nothing_are_not_named_and_bad_ones_are_refused():
    neutral = transformers.GenerationConfig._get_default_generation_params()
    assert sampling_defaults(neutral | {"typical_p": 0.5, "begin_suppress_tokens": []}) == {"temperature": 0}
    with pytest.raises(LoadError, match="suppress_tokens must be a list"):
        sampling_defaults({"suppress_tokens": ["a"]})


def with_images(family, folder, **settings):
    edit_json((folder := copy_of(family, folder)) / "preprocessor_config.json", **settings)
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "size"),
    [
        ("qwen2_5_vl", {"do_resize": False}, (448, 252)),
        ("qwen3_vl", {"do_resize": False}, (32, 32)),
        ("idefics3", {"do_resize": False}, (160, 32)),
        ("llava_next", {"do_resize": False, "do_center_crop": False}, (130, 70)),
        ("llava", {"do_pad": True, "do_normalize": None}, (130, 70)),
    ],
)
def test_image_settings_are_followed_as_transformers_follows_them(
    family, settings, size, tmp_path, monkeypatch
):
    folder, images = with_images(family, tmp_path, **settings), [random_image(*size)]
    monkeypatch.setattr("tests.checkpoint.folders.IMAGES", images)
    assert gap(logits(folder), reference_logits(folder, QUESTION, images, forced=FORCED)) < 1e-3


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llava", "do_resize", False),
        ("llava", "do_center_crop", False),
        ("llava", "size", {"shortest_edge": 8}),
        ("llava", "size", {"height": 300, "width": 200}),
        ("llava", "crop_size", {"height": 8, "width": 8}),
        ("llava", "image_processor_type", "PixtralImageProcessor"),
        ("llava_next", "size", {"shortest_edge": 300}),
        ("llava_onevision", "image_grid_pinpoints", [[60, 120]]),
        ("qwen2_vl", "merge_size", 1),
        ("qwen3_vl", "patch_size", 14),
        ("smolvlm", "max_image_size", {"longest_edge": 64}),
        ("smolvlm", "size", {"height": 64, "width": 64}),
    ],
)
def test_an_image_setting_that_is_not_followed_is_named(family, key, value, tmp_path):
    checkpoint = open_checkpoint(with_images(family, tmp_path, **{key: value}))
    with pytest.warns(FastlookWarning, match=f"image processor of .* sets {key}="):
        family_of(checkpoint)


@pytest.mark.parametrize(
    "name",
    [
        *("llava-1.5-7b-hf", "Qwen2.5-VL-7B-Instruct", "Qwen3-VL-4B-Instruct"),
    ],
)
def test_published_settings_draw_no_warning(name):
    folder = published(name)
    sampling_defaults(read_json(folder / "generation_config.json"))
    saved = (read_json(folder / f"{file}.json") for file in ("config", "preprocessor_config"))
    assert family_of(described(*saved)).vision
