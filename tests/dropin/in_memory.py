"""Transformers models that a test may change, and what they hold."""

import copy
from dataclasses import fields, is_dataclass

import torch

from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import reference_inputs, reference_model, reference_processor

QUESTION = "What is the matter here?"


def fresh(family, device="cpu", dtype=torch.float32):
    folder = tiny_checkpoint(family)
    return copy.deepcopy(reference_model(folder)).to(device, dtype), reference_processor(folder)


@torch.no_grad()
def own_logits(model, family, images=None):
    """What the transformers model itself predicts after QUESTION."""
    inputs = reference_inputs(tiny_checkpoint(family), QUESTION, images)
    return model(**{name: x.to(model.device) for name, x in inputs.items()}).logits[0, -1].float().cpu()


def storages(root):
    """Bytes by address, of every tensor that can be reached from a decoder or an image encoder."""
    found, seen, pending = {}, {}, [root]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            found[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        elif isinstance(value, list | tuple | dict):
            pending += value.values() if isinstance(value, dict) else value
        elif is_dataclass(value):
            pending += [getattr(value, field.name) for field in fields(value)]
        elif getattr(value, "__closure__", None):
            pending += [cell.cell_contents for cell in value.__closure__]
        elif type(value).__module__.startswith("fastlook._models"):
            pending += vars(value).values()
    return found
