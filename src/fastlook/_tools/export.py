"""Writes a quantized copy of a checkpoint, one matrix or layer at a time."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fastlook._checkpoint.checkpoint import Checkpoint, save_metadata
from fastlook._checkpoint.experts import StackedExperts
from fastlook._checkpoint.quantized.saved import saved_settings, saved_tensors
from fastlook._checkpoint.weights import Weights
from fastlook._engine.devices import choose_device, choose_dtype
from fastlook._engine.model import load_checkpoint
from fastlook._errors import InputError, LoadError
from fastlook._models.drafts.mtp import MultiTokenHead
from fastlook._models.registry import family_of
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Method, Scheme
from fastlook._quant.weight import Weight
from fastlook._tools.calibration import calibrate
from fastlook._tools.examples import Example
from fastlook._tools.exchanges import answer_examples
from fastlook._tools.folder import new_folder, write_shards
from fastlook._tools.inventory import Inventory, take_inventory
from fastlook._tools.passages import Passage, embed_passage, memory_errors_explained
from fastlook._tools.progress import progress

Named = Iterator[tuple[str, Weight]]


@dataclass(frozen=True)
class Calibration:
    examples: Sequence[Example]
    max_tokens: int
    max_image_tokens: int | None = None
    dtype: str | None = None  # of the activations


@torch.inference_mode()
def save_quantized(
    checkpoint: Checkpoint,
    out: Path,
    scheme: Scheme,
    method: Method | Calibration,
    device: str | None = None,
) -> None:
    """A `Calibration` asks for GPTQ. What is not quantized keeps the checkpoint's dtype."""
    if checkpoint.scheme is not None:
        raise InputError(
            f"{checkpoint.name} is already {checkpoint.scheme}, and quantizing it again would add to its "
            "error. Load it as it is, or name the unquantized model.",
            "model",
        )
    family, source = family_of(checkpoint), checkpoint.weights
    if experts := family.decoder.experts:
        source = StackedExperts(source, experts[0].count)
    stored = Weights(source, choose_device(device), checkpoint.dtype or torch.float32)
    inventory = take_inventory(family, source, MultiTokenHead.find(checkpoint, family))
    size = sum(map(math.prod, inventory.plain.values())) * stored.dtype.itemsize
    size += sum(scheme.matrix_bytes(*shape) for shape in inventory.quantized.values())
    with new_folder(out, size) as folder, memory_errors_explained():
        if isinstance(method, Calibration):
            name, quantized = "gptq", _calibrated(checkpoint, scheme, method, stored)
        else:
            name, quantized = method, _rounded(stored, inventory, scheme, method)
        save_metadata(checkpoint, folder)
        config = json.loads((folder / "config.json").read_bytes())
        config["quantization_config"] = saved_settings(scheme, name)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        write_shards(_tensors(quantized, stored, inventory), folder)


def _tensors(quantized: Named, stored: Weights, inventory: Inventory) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in progress(quantized, "Quantizing", "matrix", len(inventory.quantized)):
        # A NaN or an infinity takes over the scale of its group.
        if (
            not isinstance(weight, torch.Tensor)
            and not weight.scales.lt(torch.finfo(torch.float16).max).all()
        ):
            raise LoadError(f"Tensor {name!r} is not finite. Download or copy the checkpoint again.")
        yield from saved_tensors(name, weight).items()
    for name, shape in inventory.plain.items():
        yield name, stored.source.tensor(name, shape, torch.device("cpu"), stored.dtype)


def _rounded(stored: Weights, inventory: Inventory, scheme: Scheme, method: Method) -> Named:
    quantizer = make_quantizer(scheme, method)
    return ((name, quantizer(stored.tensor(name, *shape))) for name, shape in inventory.quantized.items())


def _calibrated(checkpoint: Checkpoint, scheme: Scheme, calibration: Calibration, stored: Weights) -> Named:
    weights = replace(stored, dtype=choose_dtype(calibration.dtype, stored.device))
    return calibrate(
        family_of(checkpoint), weights, _passages(checkpoint, scheme, calibration, weights), scheme
    )


def _passages(
    checkpoint: Checkpoint, scheme: Scheme, calibration: Calibration, weights: Weights
) -> list[Passage]:
    """The model that writes the answers is quantized without data, so it fits wherever the result will."""
    with load_checkpoint(
        checkpoint,
        device=weights.device,
        dtype=weights.dtype,
        quantize=scheme.kind,
        group_size=scheme.group_size,
    ) as model:
        exchanges = answer_examples(
            model, checkpoint, calibration.examples, calibration.max_tokens, calibration.max_image_tokens
        )
        return [embed_passage(model._runner, each.prompt, each.answer) for each in exchanges]
