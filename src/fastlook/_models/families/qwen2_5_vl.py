"""Qwen2.5-VL: Qwen2-VL with RMS norms, a gated MLP and windowed attention in its tower."""

from dataclasses import replace

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._errors import LoadError
from fastlook._models.families import qwen2_vl
from fastlook._models.family import Family

_NAMES = replace(qwen2_vl.NAMES, up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj")


def family(checkpoint: Checkpoint) -> Family:
    vision = checkpoint.config.vision_config
    if vision.hidden_act != "silu":
        raise LoadError(
            f"{checkpoint.name}'s tower sets hidden_act={vision.hidden_act!r}; fastlook runs 'silu'."
        )
    tower = qwen2_vl.read_tower(
        vision, _NAMES, vision.hidden_size, vision.intermediate_size, vision.out_hidden_size
    )
    tower = replace(
        tower,
        transformer=replace(tower.transformer, rms=True),
        window=vision.window_size // tower.cell,
        windowed_blocks=frozenset(range(vision.depth)) - frozenset(vision.fullatt_block_indexes),
    )
    return qwen2_vl.family_around(checkpoint, tower)
