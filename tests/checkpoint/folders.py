"""Copies of the tiny checkpoints, rewritten into other layouts, and their logits."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

import fastlook
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image
from tests.support.tracing import trace_logits

QUESTION, FORCED = "What is this?", [70, 81, 92, 103]
IMAGES = [random_image(130, 70)]


def copy_of(family, folder):
    return Path(shutil.copytree(tiny_checkpoint(family), folder / family))


def tensors_of(family):
    return load_file(tiny_checkpoint(family) / "model.safetensors")


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | changes))


def save_shards(tensors, folder, save=torch.save, name="pytorch_model.bin"):
    """Replaces a folder's weights with two shards and their index."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    stem, suffix = name.split(".")
    shards = {key: f"{stem}-0000{at % 2 + 1}-of-00002.{suffix}" for at, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save({key: tensors[key] for key in tensors if shards[key] == shard}, folder / shard)
    edit_json(folder / f"{name}.index.json", weight_map=shards)


def logits(folder, **parts):
    with fastlook.load(folder, device="cpu", dtype="float32", context=512, **parts) as model:
        return trace_logits(model, QUESTION, IMAGES if model.supports_images else None, forced=FORCED)


def gap(a, b):
    return (a - b).abs().max().item()
