import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from fastlook import LoadError
from fastlook._checkpoint.checkpoint import save_metadata
from fastlook._checkpoint.generation import sampling_defaults
from fastlook._checkpoint.loader import open_checkpoint
from tests.checkpoint.folders import FORCED, QUESTION, copy_of, edit_json, gap, logits, read_json
from tests.prompt.support import tokenizer_with
from tests.support.checkpoints import published, tiny_checkpoint
from tests.support.command import python
from tests.support.oracle import reference_logits
from tests.support.tokens import EOS, token_id


def test_a_published_checkpoint():
    checkpoint = open_checkpoint(published("llava-1.5-7b-hf"))
    assert (checkpoint.dtype, checkpoint.scheme, checkpoint.eos_token_ids) == (torch.float16, None, {2})
    assert (checkpoint.config.text_config.hidden_size, checkpoint.config.image_token_id) == (4096, 32000)
    assert checkpoint.image_config["size"] == {"shortest_edge": 336}
    assert checkpoint.processor_config["patch_size"] == 14
    assert checkpoint.sampling_defaults == {"temperature": 0}
    assert "ASSISTANT:" in checkpoint.chat_template


def test_each_place_for_a_template_overrides_the_one_before(tmp_path):
    folder = copy_of("llava", tmp_path)
    (folder / "chat_template.jinja").unlink()
    assert open_checkpoint(folder).chat_template is None
    named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": "named"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert open_checkpoint(folder).chat_template == "named"
    for file in (
        "tokenizer_config.json",
        "chat_template.jinja",
        "chat_template.json",
        "processor_config.json",
    ):
        if file.endswith(".json"):
            edit_json(folder / file, chat_template=file)
        else:
            (folder / file).write_text(file)
        assert open_checkpoint(folder).chat_template == file


def test_image_settings_nested_in_the_processors(tmp_path):
    folder = copy_of("llava", tmp_path)
    before = open_checkpoint(folder)
    (folder / "preprocessor_config.json").unlink()
    edit_json(folder / "processor_config.json", image_processor=before.image_config)
    after = open_checkpoint(folder)
    assert (after.image_config, after.processor_config) == (before.image_config, before.processor_config)


def test_end_tokens_are_joined(tmp_path):
    folder = copy_of("llava", tmp_path)
    text = read_json(folder / "config.json")["text_config"]
    edit_json(folder / "config.json", eos_token_id=5, text_config=text | {"eos_token_id": [6, 7]})
    edit_json(folder / "generation_config.json", eos_token_id=[8, 9])
    assert open_checkpoint(folder).eos_token_ids == {5, 6, 7, 8, 9, token_id(EOS)}
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<end_of_utterance>")
    assert token_id("<end_of_utterance>") in open_checkpoint(folder).eos_token_ids


def test_a_config_classs_default_end_token_is_not_believed(tmp_path):
    folder = copy_of("llama", tmp_path)
    config = read_json(folder / "config.json")
    del config["eos_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    assert open_checkpoint(folder).eos_token_ids == {token_id(EOS)}


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
        {"do_sample": True, "top_k": 0, "min_p": 0.1},
        {"temperature": 0.7, "repetition_penalty": 1.1},
    ],
)
def test_sampling_defaults_are_those_that_transformers_applies(saved):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint("llama"))
    model.generation_config = transformers.GenerationConfig(**saved)
    applied, _ = model._prepare_generation_config(None)
    defaults = sampling_defaults(saved)
    assert defaults.get("repetition_penalty", 1) == applied.repetition_penalty
    assert defaults["temperature"] == (applied.temperature if applied.do_sample else 0)
    if applied.do_sample:
        assert (defaults["top_k"], defaults["top_p"]) == (applied.top_k, applied.top_p)
        assert defaults["min_p"] == (applied.min_p or 0)


@pytest.mark.parametrize("family", ["qwen3", "llava_next", "smolvlm", "qwen2_5_vl"])
def test_saved_metadata_opens_by_itself(family, tmp_path):
    sampling = sampling_defaults({"do_sample": True, "top_k": 3, "repetition_penalty": 1.2})
    sampling |= sampling_defaults(
        {"do_sample": True, "top_k": 3, "suppress_tokens": [9], "max_new_tokens": 5}
    )
    before = replace(open_checkpoint(tiny_checkpoint(family)), sampling_defaults=sampling)
    before = replace(before, eos_token_ids=before.eos_token_ids | {3})
    save_metadata(before, tmp_path / "saved")
    shutil.copy(tiny_checkpoint(family) / "model.safetensors", tmp_path / "saved")
    after = open_checkpoint(tmp_path / "saved")
    for field in ("image_config", "processor_config", "chat_template", "eos_token_ids", "sampling_defaults"):
        assert getattr(after, field) == getattr(before, field)
    assert gap(logits(tmp_path / "saved"), logits(tiny_checkpoint(family))) == 0


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", '{"model_type": ', "config.json of .* is not valid JSON"),
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", "{}", "model_type None"),
        ("config.json", '{"model_type": "llama", "hidden_size": "wide"}', "not valid.*hidden_size"),
        ("generation_config.json", "", "generation_config.json of .* is not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", '{"model"', "tokenizer of .* cannot be read"),
        ("preprocessor_config.json", None, "has no preprocessor_config.json"),
    ],
)
def test_a_bad_file_is_named(file, content, message, tmp_path):
    folder = copy_of("llava", tmp_path)
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_text(content)
    with pytest.raises(LoadError, match=message):
        open_checkpoint(folder)


def test_files_saved_on_windows(tmp_path):
    folder = copy_of("llava", tmp_path)
    for file in ("config.json", "preprocessor_config.json", "generation_config.json", "chat_template.jinja"):
        (folder / file).write_text((folder / file).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert gap(logits(folder), logits(tiny_checkpoint("llava"))) == 0


def test_a_path_that_is_no_folder_says_so(tmp_path):
    with pytest.raises(LoadError, match="There is no folder"):
        open_checkpoint(str(tmp_path / "absent"))
    with pytest.raises(LoadError, match="is a file"):
        open_checkpoint(tiny_checkpoint("llama") / "config.json")
    with pytest.raises(LoadError, match=r"pass its name: 'owner/model-1\.5'"):
        open_checkpoint("https://hub.example/owner/model-1.5/tree/main")
    with pytest.raises(LoadError, match="not None"):
        open_checkpoint(None)


def test_a_checkpoints_python_never_runs(tmp_path):
    folder = copy_of("llama", tmp_path)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Slow", "custom.Fast"]})
    assert open_checkpoint(folder).config.model_type == "llama"
    edit_json(folder / "config.json", model_type="custom")
    with pytest.raises(LoadError, match="'custom', which is not supported"):
        open_checkpoint(folder)
    with pytest.raises(LoadError, match="fastlook runs: llama, llava"):
        open_checkpoint(folder, model_types=["llama", "llava"])
    assert not (tmp_path / "ran").exists()


def test_the_command_imports_no_model_code_and_leaves_transformers_whole():
    script = """
import sys
from pathlib import Path
from fastlook import _process
from fastlook._checkpoint.loader import open_checkpoint
_process.claim()
for folder in sys.argv[1:]:
    open_checkpoint(folder)
heavy = {"torchvision", "torch._dynamo", "transformers.modeling_utils", "transformers.processing_utils"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)

import importlib.metadata, transformers
from transformers.utils import import_utils, type_validators
assert type(importlib.metadata.packages_distributions()) is dict
assert import_utils._is_package_available("PIL", True)[1] == importlib.metadata.version("pillow")
scan, file = import_utils.define_import_structure, transformers.models.__file__
assert scan(file) == scan(Path(file).parent)
assert transformers.models.bert.BertConfig is transformers.BertConfig
assert "gelu" in type_validators.ACT2FN and "none" not in type_validators.ACT2FN
factory = sys.modules["transformers.models.auto.auto_factory"]
if hasattr(factory, "add_generation_mixin_to_remote_model"):
    remote = type("Remote", (transformers.PreTrainedModel,), {"prepare_inputs_for_generation": None})
    assert hasattr(factory.add_generation_mixin_to_remote_model(remote), "generate")
"""
    folders = [tiny_checkpoint(family) for family in ("qwen3", "llava_next", "smolvlm", "qwen2_5_vl")]
    assert python("-c", script, *folders).stderr == ""


def test_gemma_4_ends_its_turns_and_waits_for_results_whatever_its_configs_say(tmp_path):
    folder, ends = copy_of("gemma4", tmp_path), ["<turn|>", "<|tool_response>"]
    tokenizer = tokenizer_with(special=ends)
    tokenizer.chat_template = "".join(ends)
    tokenizer.save_pretrained(folder)
    assert open_checkpoint(folder).eos_token_ids == {token_id(EOS), *tokenizer.convert_tokens_to_ids(ends)}


def test_a_gemma_4_without_its_tower_needs_no_image_settings(tmp_path):
    folder = copy_of("gemma4", tmp_path)
    edit_json(folder / "config.json", vision_config=None)
    for file in folder.glob("*processor_config.json"):
        file.unlink()
    assert gap(logits(folder), reference_logits(tiny_checkpoint("gemma4"), QUESTION, forced=FORCED)) < 1e-3
