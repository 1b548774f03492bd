import json
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fastlook
from fastlook import InputError, LoadError
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._quant.scheme import Scheme
from fastlook._tools import export
from fastlook._tools import folder as folder_module
from fastlook._tools.export import save_quantized
from tests.checkpoint.llava_layouts import save_original
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import run
from tests.support.oracle import random_image
from tests.support.recipes import FAMILIES
from tests.support.tracing import trace_logits

FORMAT_1 = Path(__file__).parent / "format-1"
SMALL = {"device": "cpu", "dtype": "float32", "context": 1024}


def behaviour(folder, **loading):
    with fastlook.load(folder, **SMALL, **loading) as model:
        images = [random_image(70, 50)] if model.supports_images else None
        tokens = model.generate("What is it?", images, max_tokens=4, ignore_eos=True).token_ids
        return tokens, trace_logits(model, "What is it?", images, forced=tokens).tolist()


def save(source, out, scheme=Scheme("int4")):  # noqa: B008
    save_quantized(open_checkpoint(source), out, scheme, scheme.choose_method(None), "cpu")
    return out


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *((family, Scheme("int4")) for family in FAMILIES),
        ("qwen2", Scheme("int4", 32)),
        ("qwen2", Scheme("int4", -1)),
        ("qwen2", Scheme("int8")),
        ("qwen2", Scheme("fp8")),
    ],
    ids=str,
)
def test_a_saved_model_stands_alone_and_equals_one_quantized_while_loading(family, scheme, tmp_path):
    source = shutil.copytree(tiny_checkpoint(family), tmp_path / "source")
    expected = behaviour(source, quantize=scheme.kind, group_size=scheme.group_size)
    out = save(source, tmp_path / "out", scheme)
    shutil.rmtree(source)
    assert behaviour(out) == expected
    assert open_checkpoint(out).scheme == scheme


def test_a_large_model_is_saved_in_shards_that_others_can_read(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "SHARD_BYTES", 200_000)
    out = save(tiny_checkpoint("llama"), tmp_path / "new" / "out")
    assert len(list(out.glob("model-0000?-of-0000?.safetensors"))) > 1
    assert len({stat.S_IMODE(file.stat().st_mode) for file in out.iterdir()}) == 1
    assert behaviour(out) == behaviour(tiny_checkpoint("llama"), quantize="int4")


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_format_1_keeps_opening(kind):
    """The folders were written by the first release. Never write them again: add a new format beside them."""
    expected = json.loads((FORMAT_1 / "expected.json").read_text())[kind]
    with fastlook.load(FORMAT_1 / kind, **SMALL) as model:
        logits = trace_logits(model, "Hello", forced=expected["tokens"])
    assert logits.argmax(1).tolist() == expected["tokens"]
    assert logits[-1, :8].tolist() == pytest.approx(expected["last_logits"], abs=1e-3)


def test_the_documented_layout_is_enough_to_read_a_matrix(tmp_path):
    name = "model.layers.1.mlp.down_proj"
    saved = load_file(save(tiny_checkpoint("llama"), tmp_path / "out") / "model.safetensors")
    codes, scales, zeros = (saved[f"{name}.{part}"] for part in ("codes", "scales", "zeros"))
    original = load_file(tiny_checkpoint("llama") / "model.safetensors")[f"{name}.weight"]
    for column in (0, 1, 127, 128, 255):
        code = (codes[:, column // 2] >> 4 * (column % 2)) & 15
        restored = (code - zeros[:, column // 64].float()) * scales[:, column // 64]
        assert ((restored - original[:, column]).abs() <= scales[:, column // 64]).all()


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(FORMAT_1 / "int4", tmp_path / "saved")


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.9999])
def test_a_cut_short_file_is_named(saved, kept):
    content = (saved / "model.safetensors").read_bytes()
    (saved / "model.safetensors").write_bytes(content[: int(kept * len(content))])
    with pytest.raises(LoadError, match=r"model\.safetensors .* cut short"):
        fastlook.load(saved, **SMALL)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2, "kind": "int2"}, "format 2.*Upgrade fastlook"),
        ({"format_version": None}, "damaged"),
        ({"kind": "int3"}, "damaged"),
        ({"kind": "int8"}, "has shape"),
    ],
)
def test_a_newer_or_damaged_format_is_explained(saved, changes, message):
    config = json.loads((saved / "config.json").read_text())
    config["quantization_config"] |= changes
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=message):
        fastlook.load(saved, **SMALL)


def test_an_interrupted_run_leaves_nothing(tmp_path, monkeypatch):
    real = export.saved_tensors

    def interrupt(name, weight):
        assert not (tmp_path / "out").exists()
        if "layers.1." in name:
            assert list(tmp_path.glob(".out*/*.safetensors"))
            raise KeyboardInterrupt
        return real(name, weight)

    monkeypatch.setattr(folder_module, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(export, "saved_tensors", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(tiny_checkpoint("llama"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_folder_that_appears_meanwhile_is_kept_and_so_is_the_work(tmp_path):
    with (
        pytest.raises(InputError, match="It is complete, in"),
        folder_module.new_folder(tmp_path / "out", 0) as staging,
    ):
        (staging / "ours").touch()
        (tmp_path / "out" / "theirs").mkdir(parents=True)
    assert (staging / "ours").exists() and (tmp_path / "out" / "theirs").exists()


def test_a_disk_without_room_is_found_at_the_start(tmp_path):
    with pytest.raises(InputError, match="GiB free"), folder_module.new_folder(tmp_path / "out", 2**60):
        pytest.fail("writing began")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_weights_that_are_not_finite_are_neither_saved_nor_run(kind, value, tmp_path):
    source = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "source")
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(LoadError, match=r"up_proj.*not finite"):
        save(source, tmp_path / "out", Scheme(kind))
    assert list(tmp_path.iterdir()) == [source]
    with (
        fastlook.load(source, quantize=kind) as model,
        pytest.raises(fastlook.GenerationError, match="finite"),
    ):
        model.generate("Hi", max_tokens=1)


def test_the_command_fills_an_empty_folder_and_never_overwrites(tmp_path):
    arguments = ("quantize", tiny_checkpoint("llama"), tmp_path, "--to", "int4", "--group-size", 64)
    done = run(*arguments, "--method", "rtn")
    assert done.status == 0 and "int4 (groups of 64) by rtn" in done.err
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert json.loads(before["config.json"])["quantization_config"] == {
        "quant_method": "fastlook",
        "format_version": 1,
        "kind": "int4",
        "group_size": 64,
        "method": "rtn",
    }
    done = run(*arguments)
    assert done.status == 1 and "already exists" in done.err
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--to", "int3"], "int8, int4 or fp8"),
        (["--to", "int4", "--method", "gptq"], "needs --calibration"),
        (["--to", "int4", "--method", "hqq", "--calibration", "rows.jsonl"], "are for gptq"),
        (["--to", "fp8", "--calibration", "rows.jsonl"], "fp8 is made with rtn"),
        (["--to", "int4", "--calibration", "absent.jsonl"], "absent.jsonl"),
        (["--to", "int8"], "already int4"),
    ],
)
def test_the_command_explains_bad_flags(tmp_path, flags, message):
    done = run("quantize", FORMAT_1 / "int4", tmp_path / "out", *flags)
    assert done.status == 1 and message in done.err
    assert not list(tmp_path.iterdir())


def test_the_original_llava_layout_is_saved_with_its_tower_inside(tmp_path):
    (parts := tmp_path / "parts").mkdir()
    source = save_original("llava_next", parts)
    expected = behaviour(source, quantize="int4")
    out = save(source, tmp_path / "out")
    shutil.rmtree(parts)
    assert behaviour(out) == expected


def test_an_adapter_is_merged_into_the_saved_model(tmp_path):
    base, adapter, out = tiny_checkpoint("llama"), tmp_path / "adapter", tmp_path / "out"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    name = "base_model.model.model.layers.0.mlp.down_proj.lora_{}.weight"
    tensors = {name.format("A"): torch.eye(2, 256), name.format("B"): torch.ones(128, 2).triu()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert run("quantize", base, out, "--to", "int8", "--adapter", adapter, "--device", "cpu").status == 0
    assert (
        behaviour(out)
        == behaviour(base, adapter=adapter, quantize="int8")
        != behaviour(base, quantize="int8")
    )
