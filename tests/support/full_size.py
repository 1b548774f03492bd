"""A benchmark preset in fastlook and in transformers, with the same random weights.

    check = FullSize(PRESETS["llava-next-7b"], "cuda")
    exact = check.oracle_logits(torch.float32)
    allowed = 1.5 * logits_error(check.oracle_logits(torch.bfloat16), exact)
    with check.load() as model:
        assert logits_error(check.engine_logits(model), exact) <= allowed

Both sides must be on the same kind of device, since a CPU and a GPU draw different numbers.
"""

import gc
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights

from fastlook._bench.folder import write_folder
from fastlook._bench.presets import PRESETS
from fastlook._bench.random_weights import RandomSource
from fastlook._bench.reference import model_inputs, random_model, stored_tensors, unfilled_model
from fastlook._bench.workload import QUESTION, photos
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.model import load_checkpoint
from tests.support.oracle import with_forced
from tests.support.tracing import trace_logits


class FullSize:
    """`preset` is a Preset or its name. The reference job's prompt is followed by `forced` random tokens."""

    def __init__(self, preset, device, forced=64):
        self.preset = PRESETS[preset] if isinstance(preset, str) else preset
        self.device = torch.device(device)
        self.question, self.photo = QUESTION, next(photos())
        ordinary = np.setdiff1d(
            np.arange(self.preset.text_config["vocab_size"]), list(self.preset.special_tokens.values())
        )
        self.forced = np.random.default_rng(0).choice(ordinary, forced).tolist()
        self._directory = tempfile.TemporaryDirectory(prefix="fastlook-full-size-")
        self.folder = Path(self._directory.name)
        write_folder(self.preset, self.folder)

    def checkpoint(self):
        return replace(open_checkpoint(self.folder), weights=RandomSource(self.preset.config["model_type"]))

    def load(self, **options):
        """fastlook's model. Takes the options of `load_checkpoint`."""
        return load_checkpoint(self.checkpoint(), device=self.device, **options)

    def engine_logits(self, model):
        model.clear_caches()
        return trace_logits(model, self.question, [self.photo], forced=self.forced)

    def oracle_inputs(self, dtype=torch.float32):
        processor = transformers.AutoProcessor.from_pretrained(self.folder)
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
            self.folder, backend="pil"
        )
        return dict(model_inputs(processor, self.question, self.photo, self.device, dtype))

    @torch.no_grad()
    def oracle_logits(self, dtype=torch.float32, edit=None):
        """float32 [forced, vocab] on the CPU, from one pass of transformers' model in `dtype`.

        `edit(model)` may change the weights first, as a check of a quantized model needs.
        The model is freed on return.
        """
        inputs = with_forced(self.oracle_inputs(dtype), self.forced)
        is_huge = "num_experts" in self.preset.text_config
        model = (layer_by_layer if is_huge and not edit else random_model)(self.folder, self.device, dtype)
        if edit:
            edit(model)
        # cuDNN would otherwise compute the patch embedding in TF32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits = model(**inputs, use_cache=False, logits_to_keep=len(self.forced)).logits
        logits = logits[0, -len(self.forced) :].float().cpu()
        del model, inputs
        gc.collect()
        torch.cuda.empty_cache()
        return logits


def layer_by_layer(folder, device, dtype):
    """`random_model`, for one that would not fit: a decoder layer has its weights only while it runs."""
    with init_empty_weights():
        model = unfilled_model(folder, device, dtype)
    source, stored = RandomSource(model.config.model_type), stored_tensors(model)

    def fill(module, prefix, wanted):
        drawn = {
            name.removeprefix(prefix): source.tensor(name, tuple(tensor.shape), device, dtype)
            for name, tensor in stored
            if wanted(name)
        }
        module.load_state_dict(drawn, strict=False, assign=True)

    layers = "model.language_model.layers."
    fill(model, "", lambda name: not name.startswith(layers))
    model.tie_weights()
    for index, layer in enumerate(model.model.language_model.layers):
        own = f"{layers}{index}."
        layer.register_forward_pre_hook(lambda m, _, own=own: fill(m, own, lambda name: name.startswith(own)))
        layer.register_forward_hook(lambda module, _, output: (module.to("meta"), output)[1])
    return model


def logits_error(logits, exact):
    """The root mean square of the difference, as a share of the exact logits' own."""
    return ((logits - exact).norm() / exact.norm()).item()


def cut_down(preset, layers=2, text=None, vision=None):
    """The preset with `layers` layers in its decoder and in its tower, and other changes to their configs."""
    tower = preset.config["vision_config"]
    shallow = {
        "depth": layers,
        "num_hidden_layers": layers,
        "deepstack_visual_indexes": list(range(layers - 1)),
        "fullatt_block_indexes": [layers - 1],
    }
    parts = {
        "text_config": preset.text_config | {"num_hidden_layers": layers} | (text or {}),
        "vision_config": tower
        | {key: value for key, value in shallow.items() if key in tower}
        | (vision or {}),
    }
    return replace(preset, config=preset.config | parts)


def tiny_preset():
    """LLaVA-NeXT with 56-pixel tiles and a few hundred thousand weights."""
    text = {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 1024}
    preset = cut_down(
        PRESETS["llava-next-7b"],
        text=text | {"num_attention_heads": 4, "num_key_value_heads": 2},
        vision={"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "image_size": 56},
    )
    grids = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
    sizes = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    return replace(
        preset,
        config=preset.config | grids | {"image_token_index": 4000},
        image_config=preset.image_config | grids | sizes,
        special_tokens=preset.special_tokens | {"<image>": 4000, "<pad>": 4001},
    )
