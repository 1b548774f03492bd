"""Small random checkpoints of every family, and the small files of published ones. They need no network."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

from fastlook._checkpoint.loader import open_checkpoint
from tests.support.ocr_recipes import IMAGE_TOKENS
from tests.support.recipes import GEMMA_TOKENS, RECIPES
from tests.support.tokens import IMAGE, TEMPLATE, tiny_tokenizer

_BUFFERS = {"layer_scalar": 0.9, "std_bias": 0, "std_scale": 1}
_BUFFERS |= {"input_min": -2, "input_max": 2, "output_min": -2, "output_max": 2}


def randomize(model):
    """The usual initial weights make attention uniform, norms one and biases zero, which hides bugs."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):  # from heads that forget at once to those that hardly do
            values = 1.5 * noise - 2
        elif name.endswith("bias") or (
            parameter.ndim == 1 and not parameter.any()
        ):  # some norms add one to their weights
            values = 0.2 * noise
        elif name.endswith(("q_norm.weight", "k_norm.weight")) and "gemma4" in model.config.model_type:
            values = 0.5 + 0.1 * noise  # its scores have no other scale
        elif parameter.ndim == 1:
            values = 1 + 0.2 * noise if name.endswith("weight") else noise
        elif "embed_tokens" in name:  # small where it is also the head, or each token would predict itself
            values = noise * (0.15 if model.config.tie_word_embeddings else 1.0)
        elif "position_embedding" in name or "pos_embed" in name:
            values = 0.5 * noise
        elif ".experts." in name:
            values = noise / parameter.shape[-1] ** 0.5
        else:
            sharp = any(part in name for part in ("q_proj", "k_proj", "lm_head"))
            values = noise * (1.5 if sharp else 1.0) / parameter[0].numel() ** 0.5
        parameter.data.copy_(values)
    for name, buffer in sorted(model.named_buffers()):
        if (mean := _BUFFERS.get(name.rpartition(".")[2])) is not None:
            buffer.copy_(mean + 0.2 * torch.randn(buffer.shape, generator=generator))


def _merge(settings, changes):
    merged = dict(settings)
    for key, value in changes.items():
        merged[key] = settings[key] | value if key.endswith("_config") else value
    return merged


def save_checkpoint(family, folder, config=None, images=None, processor=None, **saving):
    """Writes a family's checkpoint in float32, with changes to the settings of its three config files."""
    folder = Path(folder)
    settings, image_settings, processor_settings = RECIPES[family]()
    settings = _merge(settings, config or {})
    auto = transformers.AutoModelForImageTextToText if image_settings else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        model = auto.from_config(transformers.AutoConfig.for_model(**settings))
    randomize(model)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, **saving)
    tokenizer = tiny_tokenizer()
    qwen_image = "<|vision_start|><|image_pad|><|vision_end|>"
    tokenizer.chat_template = TEMPLATE.replace(
        "PLACEHOLDER", qwen_image if family.startswith(("qwen", "glm", "paddle")) else IMAGE
    )
    if own := GEMMA_TOKENS.get(family[:6]):
        tokenizer.add_tokens(list(own.values()), special_tokens=True)
        tokenizer.init_kwargs |= own
        tokenizer.chat_template = TEMPLATE.replace(
            "PLACEHOLDER", own["boi_token" if "3" in family else "image_token"]
        )
    tokenizer.init_kwargs |= IMAGE_TOKENS.get(family, {})
    tokenizer.save_pretrained(folder)
    if image_settings:
        (folder / "preprocessor_config.json").write_text(json.dumps(image_settings | (images or {})))
        (folder / "processor_config.json").write_text(json.dumps(processor_settings | (processor or {})))
    return folder


def scratch_folder():
    """An empty folder that lasts as long as the process, for what is cached across tests."""
    root = Path(tempfile.mkdtemp(prefix="fastlook-tests-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


@functools.cache
def tiny_checkpoint(family):
    """The folder of a family's checkpoint, made once per process. Copy it before changing it."""
    return save_checkpoint(family, scratch_folder() / f"tiny-{family}")


@functools.cache
def opened(family):
    return open_checkpoint(tiny_checkpoint(family))


def published(name):
    """The folder of a real checkpoint's small files. Skips the test where they are absent."""
    folder = Path(__file__).parents[3] / "shared" / "checkpoints" / name
    if not folder.is_dir():
        pytest.skip(f"needs the metadata of {name}")
    return folder
