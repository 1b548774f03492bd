"""The one way from an `EngineConfig` to an engine: plan the memory, read the weights, join the parts."""

import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from typing import NamedTuple

import torch

from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._engine.adapters import adapter_bytes
from fastlook._engine.config import EngineConfig
from fastlook._engine.devices import choose_device, choose_dtype
from fastlook._engine.drafters import Drafter, ModelDrafter, NgramDrafter, check_vocabulary
from fastlook._engine.engine import Engine
from fastlook._engine.head_speculator import HeadSpeculator
from fastlook._engine.progress import loading_progress
from fastlook._engine.settings import whole_number
from fastlook._engine.speculator import HostSpeculator
from fastlook._errors import FastlookWarning, InputError, LoadError
from fastlook._models.drafts.mtp import MultiTokenHead
from fastlook._models.layers.loader import Loader
from fastlook._models.registry import FAMILIES, family_of
from fastlook._ops.backends import choose_ops
from fastlook._ops.reference import Ops
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from fastlook._runtime import memory
from fastlook._runtime.runner import Runner
from fastlook._runtime.sampler import Sampler

# A CPU gains nothing from long steps, and cannot be interrupted inside one.
CHUNK_SIZES = {"cuda": (3072, 2048, 1280, 1024, 512, 256), "cpu": (1024, 512, 256)}
_DRAFT_TOKENS, _DRAFT_CONTEXT = 4, 4096


class Setup(NamedTuple):
    """What is settled before any weight is read."""

    config: EngineConfig
    ops: Ops
    plan: memory.MemoryPlan


def build_engine(config: EngineConfig) -> Engine:
    """A draft model is a second engine, whole on rank 0."""
    is_model = isinstance(config.draft, str | PathLike) and config.draft != "ngram" and not config.head
    small = _plan_draft(config) if is_model else None
    runner = load_runner(plan_engine(config, small.plan.first_bytes if small else 0))
    if config.head:
        return Engine(runner, HeadSpeculator(runner, config.head.draft_tokens))
    if config.draft is None:
        if not config.compile and MultiTokenHead.find(config.checkpoint, config.family):
            message = (
                f'{config.checkpoint.name} has a multi-token head. draft="mtp" (--draft mtp) decodes with it.'
            )
            warnings.warn(message, FastlookWarning, stacklevel=1)
        return Engine(runner)
    drafter = config.draft if isinstance(config.draft, Drafter) else NgramDrafter()
    if small:
        drafter = ModelDrafter(Engine(load_runner(small)), runner)
    return Engine(runner, HostSpeculator(drafter, config.speculate or _DRAFT_TOKENS, runner.ops))


def plan_engine(config: EngineConfig, reserved: int = 0) -> Setup:
    """Every rank makes the same plan, within the memory of the one that has the least."""
    family, group, stored = config.family, config.group, config.scheme or config.checkpoint.scheme
    if config.compile and (family.decoder.is_recurrent or family.decoder.experts):
        raise InputError("compile=True cannot run experts or recurrent layers. Leave it out.", "compile")
    device = group.device if group else choose_device(config.device)
    dtype = choose_dtype(config.dtype, device, for_kernels=not (config.ops or config.compile))
    if dtype == torch.float16 and family.overflows_float16:
        raise LoadError(
            f"{config.checkpoint.name} overflows float16. "
            'Pass dtype="bfloat16", or "float32" on a GPU older than sm_80.'
        )
    context = config.context
    if context is not None:
        context = whole_number("context", context, 1, family.decoder.max_positions)
    cap = None if config.max_memory is None else memory.parse_size(config.max_memory)
    held = memory.weight_bytes(family, dtype.itemsize, stored) if config.in_place else 0
    allowed, overhead = memory.measure_memory(device, held)
    ops = (
        config.ops(device, dtype)
        if config.ops
        else choose_ops(
            device, dtype, family.decoder.widths, bool(stored), config.compile, bool(config.kv_dtype)
        )
    )
    reserved += config.head.weight_bytes(dtype.itemsize, _head_scheme(config, ops)) if config.head else 0
    reserved += adapter_bytes(config.unmerged, family.decoder, dtype.itemsize)
    allowed, overhead = (
        min(allowed // (group.sharing if group else 1), cap or allowed),
        overhead + config.reserved + reserved,
    )
    if group:
        all_allowed, overheads, kinds = zip(
            *group.gather("plan", (allowed, overhead, f"{dtype} on {type(ops).__name__}")), strict=True
        )
        allowed, overhead = min(all_allowed), max(overheads)
        if len(set(kinds)) > 1:
            raise LoadError(
                f"The ranks must be alike, and chose {', '.join(kinds)}. Pass a dtype that all run."
            )
    plan = memory.plan_memory(
        family,
        itemsize=dtype.itemsize,
        scheme=stored,
        context=context,
        allowed=allowed,
        overhead=overhead,
        chunk_sizes=(config.chunk_rows,)
        if config.chunk_rows
        else CHUNK_SIZES.get(device.type, CHUNK_SIZES["cpu"]),
        fill=cap is not None,
        reads_host_memory=ops.reads_host_memory and not config.in_place,
        rounds_head=ops.rounds_int4_head and not config.in_place,
        replays=ops.replays and config.graphs_tower,
        on_cpu=device.type == "cpu",
        max_running=config.max_running,
        ranks=config.tensor_parallel,
    )
    return Setup(config, ops, plan)


def load_runner(setup: Setup) -> Runner:
    """On a CPU it reads on a thread of its own, whose OpenMP team ends with it.

    GNU's OpenMP keeps a team for each thread that has used PyTorch. Once they outnumber the cores, every
    team sleeps between kernels and must be woken for the next, which nearly halves the decoding rate.
    """
    config, device, abandoned = setup.config, setup.ops.device, threading.Event()
    with (
        explaining_memory(device),
        loading_progress(config.checkpoint.name, len(config.family.decoder.blocks)) as advance,
    ):

        def on_block() -> None:
            if abandoned.is_set():
                raise KeyboardInterrupt
            advance()

        with ThreadPoolExecutor(1, "fastlook-load") as thread:
            try:
                runner = (
                    thread.submit(_read, setup, on_block).result()
                    if device.type == "cpu"
                    else _read(setup, on_block)
                )
            finally:
                abandoned.set()
    if config.group:
        config.group.gather("loaded", None)
    return runner


@torch.inference_mode()
def _read(setup: Setup, on_block: Callable[[], None]) -> Runner:
    config, ops, plan = setup
    family, scheme, rank = config.family, config.scheme, config.group.rank if config.group else 0
    weights, stored, head = (
        Weights(config.checkpoint.weights, ops.device, ops.dtype),
        scheme or config.checkpoint.scheme,
        None,
    )
    encoder = None if rank else family.load_encoder(weights, ops)
    if stored and stored.kind == "int4" and ops.rounds_int4_head and not config.in_place and not rank:
        head = family.load_head(
            weights, ops, make_quantizer(Scheme("int8"))
        )  # while there is room for temporaries
    if config.head and not rank:
        own, rounding = replace(weights, source=config.head.source), _head_scheme(config, ops)
        config.head.load(
            Loader(own, ops, make_quantizer(rounding) if rounding else None), Loader(weights, ops)
        )
    memory.release_unused(ops.device)
    size = family.decoder.packed_bytes(ops.dtype.itemsize, stored)
    arena = memory.Arena(size if ops.device.type == "cuda" and not config.in_place else 0, ops.device)
    quantizer = make_quantizer(scheme) if scheme else None
    loader = Loader(
        weights,
        ops,
        quantizer,
        rank,
        config.tensor_parallel,
        arena.keep,
        config.prepared,
        on_block,
        stored is not None,
        adapters=config.unmerged,
    )
    decoders = family.load_decoders(loader, head, plan.embedding_on_host)
    memory.release_unused(ops.device)
    sampler = config.sampler(ops, decoders[-1], encoder) if config.sampler else Sampler(ops)
    drafting = None if rank else config.head
    return Runner(family, decoders, encoder, sampler, plan, config.group, drafting, bool(config.adapters))


def _head_scheme(config: EngineConfig, ops: Ops) -> Scheme | None:
    """A head is read once for each draft, and rounding it can change no answer."""
    if stored := config.scheme or config.checkpoint.scheme:
        return Scheme("int8" if stored.kind in ("int8", "fp8") else "int4")
    return Scheme("int8") if ops.rounds_drafters else None


def _plan_draft(target: EngineConfig) -> Setup:
    assert isinstance(target.draft, str | PathLike)
    is_int4 = target.draft == "int4"
    if is_int4 and (target.checkpoint.scheme or target.quantize == "int4"):
        raise InputError(
            'draft="int4" needs a model that is stored unquantized, and not run in int4.', "draft"
        )
    checkpoint = target.checkpoint if is_int4 else open_checkpoint(target.draft, model_types=FAMILIES)
    check_vocabulary(checkpoint, target.checkpoint)
    context = _DRAFT_CONTEXT if target.context is None else whole_number("context", target.context, 1)
    config = EngineConfig(
        checkpoint,
        device=target.group.device if target.group else target.device,
        dtype=target.dtype,
        context=min(context, family_of(checkpoint).decoder.max_positions),
        quantize="int4" if is_int4 else None,
        compile=target.compile,
        graphs_tower=False,  # their room would come out of the model's
    )
    setup = plan_engine(config)
    if target.max_memory is None:
        return setup
    return setup._replace(
        plan=replace(setup.plan, max_pages=setup.plan.first_pages)
    )  # the model takes the rest


@contextmanager
def explaining_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise LoadError(
            f"{device} ran out of memory while loading. Another program may have just taken some: "
            "free it, or pass a lower max_memory= or quantize=."
        ) from None
