"""From a checkpoint to a Model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._engine.devices import choose_device, choose_dtype
from fastlook._engine.model import Model
from fastlook._engine.progress import loading_progress
from fastlook._engine.settings import whole_number
from fastlook._errors import InputError, LoadError
from fastlook._limits import Limits
from fastlook._models.decoder import Decoder, load_decoder, load_rounded_head, packed_bytes
from fastlook._models.family import Family, ImageEncoder
from fastlook._models.registry import family_of
from fastlook._ops.choice import choose_ops
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from fastlook._runtime import memory
from fastlook._runtime.arena import Arena
from fastlook._runtime.runner import Runner

# A CPU gains nothing from long steps, and cannot be interrupted inside one.
_CHUNK_SIZES = {"cuda": (3072, 2048, 1280, 1024, 512, 256), "cpu": (1024, 512, 256)}


@dataclass(frozen=True)
class Setup:
    """What is settled before any weight is read."""

    family: Family
    ops: Ops
    scheme: Scheme | None  # to apply while loading
    plan: memory.MemoryPlan
    in_place: bool


def load_checkpoint(
    checkpoint: Checkpoint,
    *,
    limits: Limits | None = None,
    ready: Mapping[str, Linear] | None = None,
    runner_type: type[Runner] = Runner,
    **options: Any,
) -> Model:
    """`options` are those of `plan_loading`, and `ready` is `load_decoder`'s."""
    limits = checked_limits(limits)
    family = family_of(checkpoint)
    setup = plan_loading(checkpoint, family, **options)
    with explaining_memory(setup.ops.device):
        decoder, encoder = load_parts(checkpoint, setup, ready)
        with torch.inference_mode():
            runner = runner_type(decoder, family.vision, encoder, setup.plan)
        return Model(checkpoint, family, runner, limits)


def plan_loading(
    checkpoint: Checkpoint,
    family: Family,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    context: int | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    max_memory: int | str | None = None,
    ops: Callable[[torch.device, torch.dtype], Ops] | None = None,
    chunk_rows: int | None = None,
    in_place: bool = False,
    graphs_tower: bool = True,
    measure: Callable[[torch.device, int | None, int], tuple[int, int]] | None = None,
) -> Setup:
    """`in_place` is for weights that are already on the device, and must be used where they lie.

    `measure` stands in for `memory.measure_memory`.
    """
    device = choose_device(device)
    dtype = choose_dtype(dtype, device, for_kernels=ops is None)
    scheme = scheme_to_apply(checkpoint, quantize, group_size)
    stored = scheme or checkpoint.scheme
    if context is not None:
        context = whole_number("context", context, 1, family.decoder.max_positions)
    cap = None if max_memory is None else memory.parse_size(max_memory)
    held = _weight_bytes(family, dtype.itemsize, stored) if in_place else 0
    allowed, overhead = (measure or memory.measure_memory)(device, cap, held)
    operations = ops(device, dtype) if ops else ops_for(family, device, dtype, bool(stored))
    plan = memory.plan_memory(
        family,
        itemsize=dtype.itemsize,
        scheme=stored,
        context=context,
        allowed=allowed,
        overhead=overhead,
        chunk_sizes=(chunk_rows,) if chunk_rows else _CHUNK_SIZES.get(device.type, _CHUNK_SIZES["cpu"]),
        fill=cap is not None,
        reads_host_memory=operations.reads_host_memory and not in_place,
        replays=operations.replays and graphs_tower,
    )
    return Setup(family, operations, scheme, plan, in_place)


@torch.inference_mode()
def load_parts(
    checkpoint: Checkpoint, setup: Setup, ready: Mapping[str, Linear] | None = None
) -> tuple[Decoder, ImageEncoder | None]:
    family, ops, scheme, config = setup.family, setup.ops, setup.scheme, setup.family.decoder
    weights = Weights(checkpoint.weights, ops.device, ops.dtype)
    encoder = family.vision.load(weights, ops) if family.vision else None
    stored, head = scheme or checkpoint.scheme, None
    if stored and stored.kind == "int4" and ops.rounds_int4_head and not setup.in_place:
        # Before the arena is taken, which leaves room for the temporaries.
        head = load_rounded_head(
            config, *family.decoder_weights(weights), ops, make_quantizer(Scheme("int8"))
        )
    memory.release_unused(ops.device)
    size = packed_bytes(config, ops.dtype.itemsize, stored)
    arena = Arena(size if ops.device.type == "cuda" and not setup.in_place else 0, ops.device)
    with loading_progress(checkpoint.name, config.layers) as advance:
        decoder = load_decoder(
            config,
            *family.decoder_weights(weights),
            ops,
            quantizer=make_quantizer(scheme) if scheme else None,
            keep=arena.keep,
            on_layer=advance,
            embedding_on_host=setup.plan.embedding_on_host,
            ready=ready,
            head=head,
        )
    memory.release_unused(ops.device)
    return decoder, encoder


def ops_for(family: Family, device: torch.device, dtype: torch.dtype, quantized: bool) -> Ops:
    widths = (family.decoder.hidden_size, family.decoder.intermediate_size, family.decoder.head_dim)
    return choose_ops(device, dtype, widths, quantized)


def checked_limits(limits: Limits | None) -> Limits:
    if not isinstance(limits, Limits | None):
        raise InputError(f"limits must be a fastlook.Limits, not {limits!r}.", "limits")
    return limits or Limits()


def scheme_to_apply(checkpoint: Checkpoint, quantize: str | None, group_size: int | None) -> Scheme | None:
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


@contextmanager
def explaining_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise LoadError(
            f"{device} ran out of memory while loading. Another program may have just taken some: "
            "free it, or pass a lower max_memory= or quantize=."
        ) from None


def _weight_bytes(family: Family, itemsize: int, scheme: Scheme | None) -> int:
    saved = packed_bytes(family.decoder, itemsize, None) - packed_bytes(family.decoder, itemsize, scheme)
    return memory.weight_bytes(family, itemsize) - saved
