"""From a name to a Model."""

import sys
from collections.abc import Callable
from os import PathLike

import torch
from tqdm import tqdm

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.opening import open_checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._engine.devices import choose_device, choose_dtype
from fastlook._engine.model import Model
from fastlook._engine.options import DEFAULT_MODEL
from fastlook._engine.settings import whole_number
from fastlook._errors import InputError, LoadError
from fastlook._limits import Limits
from fastlook._models.decoder import load_decoder, packed_bytes
from fastlook._models.family import Family
from fastlook._models.registry import FAMILIES, family_of
from fastlook._ops.choice import choose_ops
from fastlook._ops.reference import Ops
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from fastlook._runtime import memory
from fastlook._runtime.arena import Arena
from fastlook._runtime.runner import Runner

# A CPU gains nothing from long steps, and cannot be interrupted inside one.
_CHUNK_SIZES = {"cuda": (3072, 2048, 1280, 1024, 512, 256), "cpu": (1024, 512, 256)}


def load(
    model: str | PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    context: int | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    max_memory: int | str | None = None,
    adapter: str | PathLike[str] | None = None,
    vision_tower: str | PathLike[str] | None = None,
    projector: str | PathLike[str] | None = None,
    limits: Limits | None = None,
) -> Model:
    """Loads a Hugging Face checkpoint by hub name or folder. docs/api.md describes each option."""
    return load_checkpoint(
        open_checkpoint(
            model, adapter=adapter, vision_tower=vision_tower, projector=projector, model_types=FAMILIES
        ),
        device=device,
        dtype=dtype,
        context=context,
        quantize=quantize,
        group_size=group_size,
        max_memory=max_memory,
        limits=limits,
    )


def load_checkpoint(
    checkpoint: Checkpoint,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    context: int | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    max_memory: int | str | None = None,
    limits: Limits | None = None,
    ops: Callable[[torch.device, torch.dtype], Ops] | None = None,
    chunk_rows: int | None = None,
    in_place: bool = False,
) -> Model:
    """`in_place` is for weights that are already on the device, and must be used where they lie."""
    family = family_of(checkpoint)
    device = choose_device(device)
    dtype = choose_dtype(dtype, device, for_kernels=ops is None)
    scheme = _scheme_to_apply(checkpoint, quantize, group_size)
    if context is not None:
        context = whole_number("context", context, 1, family.decoder.max_positions)
    if not isinstance(limits, Limits | None):
        raise InputError(f"limits must be a fastlook.Limits, not {limits!r}.", "limits")
    cap = None if max_memory is None else memory.parse_size(max_memory)
    held = memory.weight_bytes(family, dtype.itemsize) if in_place else 0
    allowed, overhead = memory.measure_memory(device, cap, held)
    widths = (family.decoder.hidden_size, family.decoder.intermediate_size, family.decoder.head_dim)
    quantized = bool(scheme or checkpoint.scheme)
    operations = ops(device, dtype) if ops else choose_ops(device, dtype, widths, quantized)
    plan = memory.plan_memory(
        family,
        itemsize=dtype.itemsize,
        scheme=scheme or checkpoint.scheme,
        context=context,
        allowed=allowed,
        overhead=overhead,
        chunk_sizes=(chunk_rows,) if chunk_rows else _CHUNK_SIZES.get(device.type, _CHUNK_SIZES["cpu"]),
        fill=cap is not None,
        reads_host_memory=operations.reads_host_memory,
    )
    try:
        runner = _load_runner(checkpoint, family, operations, scheme, plan, in_place)
        return Model(checkpoint, family, runner, limits or Limits())
    except torch.OutOfMemoryError:
        raise LoadError(
            f"{device} ran out of memory while loading. Another program may have just taken some: "
            "free it, or pass a lower max_memory= or quantize=."
        ) from None


def _scheme_to_apply(checkpoint: Checkpoint, quantize: str | None, group_size: int | None) -> Scheme | None:
    if quantize is None:
        if group_size is not None:
            raise InputError('group_size needs quantize="int4" or "int8".', "group_size")
        return None
    scheme = Scheme(quantize, group_size)  # type: ignore[arg-type]
    stored = checkpoint.scheme
    if stored is None:
        return scheme
    if stored.kind != scheme.kind or group_size not in (None, stored.group_size):
        raise InputError(f"This checkpoint is already {stored.kind}. Load it without quantize=.", "quantize")
    return None


@torch.inference_mode()
def _load_runner(
    checkpoint: Checkpoint,
    family: Family,
    ops: Ops,
    scheme: Scheme | None,
    plan: memory.MemoryPlan,
    in_place: bool,
) -> Runner:
    config = family.decoder
    weights = Weights(checkpoint.weights, ops.device, ops.dtype)
    encoder = family.vision.load(weights, ops) if family.vision else None
    memory.release_unused(ops.device)
    size = packed_bytes(config, ops.dtype.itemsize, scheme or checkpoint.scheme)
    arena = Arena(size if ops.device.type == "cuda" and not in_place else 0, ops.device)
    with tqdm(
        total=config.layers, desc="Loading", unit="layer", leave=False, file=sys.stderr, delay=0.5
    ) as bar:
        decoder = load_decoder(
            config,
            *family.decoder_weights(weights),
            ops,
            quantizer=make_quantizer(scheme) if scheme else None,
            keep=arena.keep,
            on_layer=bar.update,
            embedding_on_host=plan.embedding_on_host,
        )
    memory.release_unused(ops.device)
    return Runner(decoder, family.vision, encoder, plan)
