import pytest
import torch
from safetensors.torch import save_file

from fastlook import LoadError
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.sources import TensorSource
from tests.checkpoint.folders import copy_of, edit_json, logits, save_shards, tensors_of

CPU = torch.device("cpu")
NORM = "model.norm.weight"


def one_pickle(tensors, folder, **options):
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin", **options)


def beside_a_stale_index(tensors, folder):
    one_pickle(tensors, folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={NORM: "deleted.safetensors"})


LAYOUTS = {
    "safetensors": lambda tensors, folder: None,
    "safetensors shards": lambda tensors, folder: save_shards(
        tensors, folder, save_file, "model.safetensors"
    ),
    "bin": one_pickle,
    "bin shards": save_shards,
    "old bin": lambda tensors, folder: one_pickle(tensors, folder, _use_new_zipfile_serialization=False),
    "stale index": beside_a_stale_index,
    "own name": lambda tensors, folder: (folder / "model.safetensors").rename(folder / "4bit.safetensors"),
}


def laid_out(layout, tmp_path):
    folder = copy_of("llama", tmp_path)
    LAYOUTS[layout](tensors_of("llama"), folder)
    return folder, max(path for path in folder.iterdir() if path.suffix in (".bin", ".safetensors"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_every_tensor(layout, tmp_path):
    source, tensors = open_checkpoint(laid_out(layout, tmp_path)[0]).weights, tensors_of("llama")
    assert (set(source.names()), source.used) == (set(tensors), set())
    for name, tensor in tensors.items():
        assert torch.equal(source.tensor(name, tensor.shape, CPU, torch.bfloat16), tensor.bfloat16())
    assert source.used == set(tensors)


@pytest.mark.parametrize("layout", ["safetensors", "safetensors shards", "bin", "bin shards", "old bin"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_cut_short_file_is_named(layout, kept, tmp_path):
    folder, file = laid_out(layout, tmp_path)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    with pytest.raises(LoadError, match=f"{file.name} of .* damaged"):
        logits(folder)


@pytest.mark.parametrize("layout", ["safetensors shards", "bin shards"])
def test_a_missing_shard_is_named(layout, tmp_path):
    folder, file = laid_out(layout, tmp_path)
    file.unlink()
    with pytest.raises(LoadError, match=f"lacks {file.name}"):
        logits(folder)


def test_a_shard_without_a_listed_tensor_is_named(tmp_path):
    folder, file = laid_out("bin shards", tmp_path)
    torch.save({}, file)
    with pytest.raises(LoadError, match=f"{file.name} of .* lacks the tensor"):
        logits(folder)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (NORM, None, f"has no tensor '{NORM}'"),
        (NORM, torch.ones(64), rf"'{NORM}' .* has shape \[64\], but the config asks for \[128\]"),
        ("model.layers.1.mlp.up_proj.weight", torch.ones(256, 128, dtype=torch.int8), "up_proj.* torch.int8"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(name, value, message, tmp_path):
    folder, tensors = copy_of("llama", tmp_path), tensors_of("llama") | {name: value}
    save_file({key: t for key, t in tensors.items() if t is not None}, folder / "model.safetensors")
    with pytest.raises(LoadError, match=message):
        logits(folder)


def test_no_weights_and_lfs_pointers_say_what_to_do(tmp_path):
    folder, file = laid_out("safetensors", tmp_path)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(LoadError, match="git lfs pull"):
        logits(folder)
    file.unlink()
    with pytest.raises(LoadError, match="has no weights"):
        logits(folder)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    folder, _ = laid_out("bin shards", tmp_path)
    edit_json(folder / "pytorch_model.bin.index.json", weight_map={NORM: "../other.bin"})
    with pytest.raises(LoadError, match="outside its folder"):
        logits(folder)


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = copy_of("llama", tmp_path)
    one_pickle(tensors_of("llama") | {"trap": Trap()}, folder)
    with pytest.raises(LoadError, match="runs no code"):
        logits(folder)
    assert not (tmp_path / "ran").exists()


def test_a_tensor_outlives_its_file(tmp_path):
    folder, file = laid_out("safetensors", tmp_path)
    norm = open_checkpoint(folder).weights.tensor(NORM, (128,), CPU, torch.float32)
    with file.open("r+b") as overwritten:
        overwritten.write(bytes(file.stat().st_size))
    assert torch.equal(norm, tensors_of("llama")[NORM])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (0,), (3, 5), (5000, 7001)])
def test_a_tensor_reaches_the_gpu_whole(shape):
    stored = torch.randn(shape).half()
    arrived = TensorSource({"a": stored}).tensor("a", shape, torch.device("cuda"), torch.bfloat16)
    assert torch.equal(arrived.cpu(), stored.bfloat16())
