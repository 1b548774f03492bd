import functools
import io
import re
import shutil

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import save_file

import fastlook
from fastlook import LoadError
from fastlook._checkpoint.checkpoint import save_metadata
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.original_llava import template_for
from fastlook._models.registry import family_of
from tests.checkpoint import llava_layouts as layouts
from tests.checkpoint.folders import (
    FORCED,
    IMAGES,
    QUESTION,
    copy_of,
    edit_json,
    gap,
    logits,
    read_json,
    tensors_of,
)
from tests.prompt.support import builder_for
from tests.support.checkpoints import published, tiny_checkpoint
from tests.support.command import run
from tests.support.oracle import reference_logits
from tests.support.tokens import VOCAB_SIZE, tiny_tokenizer

BOTH = pytest.mark.parametrize("family", ["llava", "llava_next"])
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "image", "image": IMAGES[0]}, {"type": "text", "text": QUESTION}]},
    {"role": "assistant", "content": "A test."},
    {"role": "user", "content": "Of what?"},
]


@functools.cache
def expected(folder):
    return reference_logits(folder, QUESTION, IMAGES, forced=FORCED)


def prompt_ids(checkpoint, prompt):
    return list(builder_for(checkpoint).build(prompt, None).token_ids)


@BOTH
def test_the_original_layout_matches_transformers_on_the_same_weights(family, tmp_path):
    folder = layouts.save_original(family, tmp_path)
    layouts.drop_image_token(folder)
    assert open_checkpoint(folder).config.image_token_id == VOCAB_SIZE
    assert gap(logits(folder), expected(tiny_checkpoint(family))) < 1e-3
    edit_json(folder / "config.json", mm_vision_select_layer=-1)
    assert gap(logits(folder), expected(tiny_checkpoint(family))) > 1e-2


def test_padding_matches_transformers(tmp_path):
    folder, padded = layouts.save_original("llava", tmp_path), copy_of("llava", tmp_path / "hf")
    edit_json(folder / "config.json", image_aspect_ratio="pad")
    edit_json(padded / "preprocessor_config.json", image_processor_type="LlavaImageProcessor", do_pad=True)
    assert gap(logits(folder), expected(padded)) < 1e-3
    assert gap(expected(padded), expected(tiny_checkpoint("llava"))) > 1e-2


@BOTH
@pytest.mark.parametrize("gpt_fast", [False, True])
def test_three_parts_match_transformers(family, gpt_fast, tmp_path):
    llm, tower = layouts.save_llm(family, tmp_path), layouts.save_tower(family, tmp_path)
    if gpt_fast:
        layouts.convert_to_gpt_fast(llm, family)
    torch.save(layouts.projector_tensors(family), tmp_path / "mm_projector.bin")
    result = logits(llm, vision_tower=tower, projector=tmp_path / "mm_projector.bin")
    assert gap(result, expected(tiny_checkpoint(family))) < 1e-3


@pytest.mark.parametrize("prefix", ["", "multi_modal_projector."])
def test_a_projectors_folder_may_name_its_tower(prefix, tmp_path):
    llm, tower = layouts.save_llm("llava", tmp_path), layouts.save_tower("llava", tmp_path)
    save_file(layouts.part("llava", r"multi_modal_projector\.", prefix), tmp_path / "projector.safetensors")
    edit_json(tmp_path / "config.json", **layouts.flat_settings("llava", tower))
    assert gap(logits(llm, projector=tmp_path), expected(tiny_checkpoint("llava"))) < 1e-3


def test_a_tower_that_has_moved_can_be_given_or_put_inside(tmp_path):
    folder = layouts.save_original("llava", tmp_path)
    tower = (tmp_path / "clip").rename(folder / "tower")
    with pytest.raises(LoadError, match=r"pass it as `vision_tower`.*clip"):
        open_checkpoint(folder)
    assert gap(logits(folder, vision_tower=tower), expected(tiny_checkpoint("llava"))) < 1e-3
    edit_json(folder / "config.json", mm_vision_tower="./tower")
    assert gap(logits(folder), expected(tiny_checkpoint("llava"))) < 1e-3


@BOTH
def test_saved_metadata_is_the_hf_layout(family, tmp_path):
    folder = layouts.save_original(family, tmp_path)
    layouts.drop_image_token(folder)
    save_metadata(open_checkpoint(folder), tmp_path / "saved")
    save_file(tensors_of(family), tmp_path / "saved" / "model.safetensors")
    assert gap(logits(tmp_path / "saved"), expected(tiny_checkpoint(family))) < 1e-3


def test_lopsided_grids_are_read_as_width_and_height(tmp_path):
    folder = layouts.save_original("llava_next", tmp_path)
    edit_json(folder / "config.json", image_grid_pinpoints=[[168, 56]])
    assert family_of(open_checkpoint(folder)).vision.plan(300, 100, None, 1).grid == (3, 1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mm_projector_type", "linear"),
        ("mm_resampler_type", "perceiver"),
        ("mm_patch_merge_type", "flat"),
        ("image_aspect_ratio", "anyres_max_9"),
        ("image_grid_pinpoints", "(1x1),...,(6x6)"),
        ("mm_use_im_start_end", True),
        ("model_type", "llava_mpt"),
    ],
)
def test_what_cannot_run_is_refused_by_name(key, value, tmp_path):
    folder = layouts.save_original("llava_next", tmp_path)
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(LoadError, match=key):
        open_checkpoint(folder)


def test_parts_that_do_not_fit_are_refused_by_name(tmp_path):
    llm, tower = layouts.save_llm("llava", tmp_path), layouts.save_tower("llava", tmp_path)
    good, narrow = tmp_path / "good.bin", tmp_path / "narrow.bin"
    torch.save(layouts.projector_tensors("llava"), good)
    torch.save({name: t[:64] for name, t in layouts.projector_tensors("llava").items()}, narrow)
    for model, parts, message in [
        (llm, {"vision_tower": tower}, "as `projector`"),
        (llm, {"projector": good}, "as `vision_tower`"),
        (llm, {"vision_tower": llm, "projector": good}, "CLIP or SigLIP"),
        (llm, {"vision_tower": tower, "projector": tower}, "not a two-layer projector"),
        (llm, {"vision_tower": tower, "projector": narrow}, r"narrow.bin has shape \[64, 32\]"),
        (tiny_checkpoint("llava"), {"projector": good}, "has its own vision tower"),
    ]:
        with pytest.raises(LoadError, match=message):
            logits(model, **parts)


@pytest.mark.parametrize(
    ("text_model", "added", "text"),
    [
        ("llama", [], "USER: [<image>]\nWhat? ASSISTANT: That. USER: Why? ASSISTANT:"),
        ("mistral", [], "[INST] [<image>]\nWhat? [/INST] That.<|im_end|>[INST] Why? [/INST]"),
        (
            "qwen2",
            ["<|im_start|>"],
            "<|im_start|>user\n[<image>]\nWhat?<|im_end|>\n<|im_start|>assistant\nThat.<|im_end|>\n"
            "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_templates(text_model, added, text):
    template = template_for(text_model, added, "[<image>]")
    rest = [{"role": "assistant", "content": "That."}, {"role": "user", "content": "Why?"}]
    for content in ("<image>\nWhat?", [{"type": "text", "text": "What?"}, {"type": "image"}]):
        messages = [{"role": "user", "content": content}, *rest]
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        assert tiny_tokenizer().apply_chat_template(messages, **options) == text


def test_a_sentencepiece_model_gives_the_ids_of_the_original_code(tmp_path):
    folder, model = layouts.save_original("llava", tmp_path), io.BytesIO()
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / file).unlink()
    options = {"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}  # as Llama's
    sentences = iter(["What is this? This is what it is.", "There are three things here."])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True, legacy=False
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    before, after = pieces.encode("USER: "), pieces.encode(f"\n{QUESTION} ASSISTANT:")
    save_metadata(open_checkpoint(folder), tmp_path / "saved")
    for checkpoint in map(open_checkpoint, (folder, tmp_path / "saved")):
        assert prompt_ids(checkpoint, CHAT[1:2]) == [1, *before, *[290] * 16, *after]


@pytest.fixture(scope="module")
def real_original(tmp_path_factory):
    """The published files, with the vocabulary and the tower's config of the `-hf` release."""
    root, hf = tmp_path_factory.mktemp("original"), published("llava-1.5-7b-hf")
    for file in published("llava-v1.5-7b").iterdir():
        shutil.copyfile(file, root / file.name)
    tokenizer = read_json(hf / "tokenizer.json")
    edit_json(root / "tokenizer.json", **tokenizer | {"added_tokens": tokenizer["added_tokens"][:3]})
    tower = root / "openai" / "clip-vit-large-patch14-336"
    tower.mkdir(parents=True)
    edit_json(tower / "config.json", **read_json(hf / "config.json")["vision_config"])
    shutil.copyfile(hf / "preprocessor_config.json", tower / "preprocessor_config.json")
    names = read_json(hf / "model.safetensors.index.json")["weight_map"]
    shards = {name.removeprefix("vision_tower."): "absent" for name in names if "vision_tower" in name}
    edit_json(tower / "model.safetensors.index.json", weight_map=shards)
    return open_checkpoint(root)


def test_the_published_original_writes_the_prompt_of_the_hf_release(real_original):
    assert prompt_ids(real_original, CHAT) == prompt_ids(open_checkpoint(published("llava-1.5-7b-hf")), CHAT)


def test_the_published_original_holds_the_tensors_and_sizes_of_the_hf_release(real_original):
    names = read_json(published("llava-1.5-7b-hf") / "model.safetensors.index.json")["weight_map"]
    assert all(map(real_original.weights.has, names))
    reached = {real_original.weights._route(name)[1] for name in names}
    stored = read_json(published("llava-v1.5-7b") / "pytorch_model.bin.index.json")["weight_map"]
    assert {re.sub(r".*\.", "", name) for name in stored.keys() - reached} == {"inv_freq"}
    ours, theirs = real_original.config, transformers.AutoConfig.from_pretrained(published("llava-1.5-7b-hf"))
    for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps", "rope_parameters"):
        assert getattr(ours.text_config, key) == getattr(theirs.text_config, key)
    assert (ours.vision_feature_layer, real_original.dtype) == (-2, torch.float16)
    assert real_original.image_config["do_pad"]


def test_an_image_token_beyond_the_embeddings_hinders_no_format_or_tool(tmp_path):
    folder = layouts.save_original("llava", tmp_path)
    layouts.drop_image_token(folder)
    with fastlook.load(folder, dtype="float32") as model:
        assert model.generate(QUESTION, IMAGES, choices=["yes", "no"]).text in ("yes", "no")
    IMAGES[0].save(tmp_path / "a.png")
    (tmp_path / "rows.jsonl").write_text('{"image": "a.png", "answer": "A test."}')
    flags = ("--to", "int4", "--calibration", tmp_path / "rows.jsonl")
    assert run("quantize", folder, tmp_path / "int4", *flags).status == 0
    judged = run("eval", folder, "--against", tmp_path / "int4", "--data", tmp_path / "rows.jsonl")
    assert judged.status == 0
