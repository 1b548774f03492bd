"""Plans a device's memory before any weight is read, and keeps to the plan."""

import math
import re
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from operator import mul
from typing import Any

import torch
from torch import Tensor

from fastlook._errors import InputError, LoadError
from fastlook._models.decoder import DecoderConfig
from fastlook._models.family import Family
from fastlook._ops.types import PAGE_SIZE
from fastlook._quant.scheme import Scheme
from fastlook._runtime.free_memory import free_and_total

MIB, GIB = 2**20, 2**30
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 2**10, "mib": MIB, "gib": GIB, "tib": 2**40}
_LARGEST_CUDA_CONTEXT = 640 * MIB
_CUDA_LIBRARIES = 416 * MIB  # kernels that load on first use, cuBLAS workspaces, graphs and small blocks
_ROUNDING = 256 * MIB  # each layer's cache, and each weight outside the arena, takes whole 2 MiB pages
_FIRST_CACHE_TOKENS = 16384
_USEFUL_CONTEXT = 4096
_ALIGNMENT = 256
# A step reads two pages of states, writes three at most, and may leave snapshots. See `Scheduler._snapshots`.
_STATE_PAGES, _USUAL_STATE_PAGES = 11, 4
_CPU_ENCODER_BUDGET = 96  # a block or two of one tile, since a CPU gains nothing from more at once
_ENCODED_CHUNKS = 3  # a GPU's budget, in patches for each row of a step
DRAFT_LOOKAHEAD = 32
_MIXED_STEP_PRODUCTS = 75 * 10**11  # about 25 ms on an H100
_TOWER_GRAPHS = 512 * MIB  # the most that they hold, over every number of tiles


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    chunk_rows: int  # the most rows in one step
    mixed_rows: int | None  # fewer, for a step that also continues answers
    encoder_budget: int  # the most patches that are encoded between two steps
    max_running: int
    first_pages: tuple[int, ...]  # by cache group; each starts this large, and grows
    max_pages: tuple[int, ...]  # its share, of which it may lend what it has not taken
    feature_bytes: int
    working_bytes: int  # one step's temporaries and the feature cache
    embedding_on_host: bool  # unless the head shares it
    graphs_tower: bool  # whether there is room for graphs of the vision tower
    lookahead: int  # places past a sequence's end that a draft head writes
    first_bytes: int  # all that the model holds until its cache grows


@dataclass(frozen=True)
class _Needs:
    family: Family
    itemsize: int
    scheme: Scheme | None
    ranks: int = 1
    embedding_on_host: bool = False
    rounds_head: bool = False  # to int8, in an int4 model

    @cached_property
    def weights(self) -> int:
        config, vision = self.family.decoder, self.family.vision
        table = config.vocab_size * config.hidden_size
        is_rounded = self.rounds_head and self.scheme is not None and self.scheme.kind == "int4"
        is_apart = not self.embedding_on_host and (is_rounded or not config.tied_head)
        tokens, width = config.per_layer_shape
        per_layer = len(config.blocks) * width * (config.hidden_size + tokens * (not self.embedding_on_host))
        tables = table * (1 if is_rounded else self.itemsize) + (is_apart * table + per_layer) * self.itemsize
        tower = vision.weight_bytes(self.itemsize) if vision else 0
        unpacked = max(map(math.prod, config.matrices)) * self.itemsize if self.scheme else 0
        return config.packed_bytes(self.itemsize, self.scheme) + unpacked + tables + tower

    @property
    def lookahead(self) -> int:
        return DRAFT_LOOKAHEAD * bool(self.family.decoder.draft_caches)

    def longest_chunk(self, chunk_rows: int) -> int:
        return max(chunk_rows, self.family.vision.two_way_rows if self.family.vision else 0)

    @cached_property
    def loading(self) -> int:
        """A layer's experts are read whole, then transposed or quantized, before there is a cache."""
        config = self.family.decoder
        stacks = (stack.shape for each in config.experts for stack in each.stacks(config.hidden_size))
        return 2 * max(map(math.prod, stacks), default=0) * self.ranks * self.itemsize

    def pages(self, chunk_rows: int, context: int) -> list[int]:
        """What one sequence holds of each cache group, and the reserved page."""
        pages, chunk_rows = [], chunk_rows and self.longest_chunk(chunk_rows)
        for window, sparse in self.family.decoder.reaches:
            span = min(window + chunk_rows + 3 * PAGE_SIZE, context) if window else context + self.lookahead
            pages.append(
                (_STATE_PAGES if chunk_rows else _USUAL_STATE_PAGES) if sparse else -(-span // PAGE_SIZE) + 1
            )
        return pages

    def cache(self, pages: list[int]) -> int:
        return sum(map(mul, pages, self.family.decoder.page_bytes(self.itemsize)))

    def features(self, chunk_rows: int, context: int) -> int:
        """Those that are kept for reuse, or the two budgets' worth that may wait for their turn."""
        if not (vision := self.family.vision):
            return 0
        kept = min(3 * context // 2, 10 * chunk_rows) * min(vision.depth, 2)
        waiting = 2 * _ENCODED_CHUNKS * chunk_rows // vision.token_patches * vision.depth
        return max(kept, waiting) * self.family.decoder.hidden_size * self.itemsize

    def working(self, chunk_rows: int, context: int) -> int:
        config, vision = self.family.decoder, self.family.vision
        keys = max(
            math.prod(spec.page_shape) * (not spec.reach.sparse)
            for spec in (block.mixer.cache for block in config.blocks)
        )
        inner = max(features for features, _ in config.matrices)
        inner = max([inner, *(each.working_width(config.hidden_size) for each in config.experts)])
        inner += 3 * len(config.blocks) * config.per_layer_shape[1]
        step = self.longest_chunk(chunk_rows) * (
            (2 * config.hidden_size + inner) * self.itemsize + (self.scheme == Scheme("fp8")) * inner // 2
        )
        step += context * keys * self.itemsize // PAGE_SIZE  # gathered keys
        logits = _max_running(chunk_rows) * config.vocab_size * 8
        tower = vision.working_bytes(context, self.itemsize) if vision else 0
        return max(step, logits, tower) + self.features(chunk_rows, context)

    def total(self, chunk_rows: int, context: int) -> int:
        return self.weights + self.working(chunk_rows, context) + self.cache(self.pages(chunk_rows, context))

    def peak(self, chunk_rows: int, context: int) -> int:
        return max(self.total(chunk_rows, context), self.weights + self.loading)

    def largest_context(self, budget: int, chunk_rows: int) -> int:
        low, high = 0, self.family.decoder.max_positions
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.peak(chunk_rows, middle) <= budget else (low, middle - 1)
        return low


def _max_running(chunk_rows: int) -> int:
    return max(8, chunk_rows // 12)


def _mixed_rows(config: DecoderConfig, chunk_rows: int) -> int | None:
    """Short steps keep streams smooth, and more of their tokens ride along with prompts at no cost.

    Where a step must unpack the weights or read every expert, long ones are worth more.
    """
    rows = max(_MIXED_STEP_PRODUCTS // sum(map(math.prod, config.matrices)) // 256 * 256, 768)
    return None if config.experts or rows >= chunk_rows else rows


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?)\s*([a-z]*)\s*", str(size).lower())
    if not match or match[2] not in _UNITS or float(match[1]) * _UNITS[match[2]] < 1:
        raise InputError(f'max_memory must be bytes or a size such as "15GiB", not {size!r}.', "max_memory")
    return int(float(match[1]) * _UNITS[match[2]])


def weight_bytes(family: Family, itemsize: int, scheme: Scheme | None = None) -> int:
    saved = family.decoder.packed_bytes(itemsize, None) - family.decoder.packed_bytes(itemsize, scheme)
    return _Needs(family, itemsize, None).weights - saved


def measure_memory(device: torch.device, held: int = 0) -> tuple[int, int]:
    """The bytes that the process can hold, `held` included, and how many of them CUDA itself takes."""
    release_unused(device)
    free, total = free_and_total(device)
    if device.type != "cuda":
        return free + held, 0
    context = min(total - free - torch.cuda.memory_reserved(device), _LARGEST_CUDA_CONTEXT)
    return min(free + held + context, total), context + _CUDA_LIBRARIES


def plan_memory(
    family: Family,
    *,
    itemsize: int,
    scheme: Scheme | None,
    context: int | None,
    allowed: int,
    overhead: int,
    chunk_sizes: tuple[int, ...],
    fill: bool,
    reads_host_memory: bool,
    rounds_head: bool = False,
    replays: bool = False,
    on_cpu: bool = False,
    max_running: int | None = None,
    ranks: int = 1,
) -> MemoryPlan:
    """Takes the largest chunk that leaves room for the context. `fill` gives the cache its full size now."""
    needs, budget = _Needs(family, itemsize, scheme, ranks=ranks, rounds_head=rounds_head), allowed - overhead
    least = context or min(_USEFUL_CONTEXT, family.decoder.max_positions)
    if reads_host_memory and (scheme or needs.peak(chunk_sizes[-1], least) > budget):
        needs = replace(needs, embedding_on_host=True)  # memory matters, and a step reads few of its rows
    chunk_rows = next((rows for rows in chunk_sizes if needs.total(rows, least) <= budget), chunk_sizes[-1])
    fitting = needs.largest_context(budget, chunk_rows)
    if fitting < (context or least // 4):
        raise LoadError(_explain(needs, chunk_rows, context or least // 4, allowed, overhead))
    if overhead:  # on CUDA, and only from what is to spare
        budget = max(budget - _ROUNDING, min(budget, needs.peak(chunk_rows, least)))
    context = context or needs.largest_context(budget, chunk_rows)
    working = needs.working(chunk_rows, context)
    has_room = budget - needs.total(chunk_rows, context) >= 2 * _TOWER_GRAPHS
    graphs = _TOWER_GRAPHS if replays and family.vision and has_room else 0
    # Beyond one whole context, the groups share memory as sequences of an ordinary length would.
    spare, usual = (
        budget - needs.total(chunk_rows, context) - graphs,
        needs.pages(0, min(context, _USEFUL_CONTEXT)),
    )
    blocks, max_running = len(family.decoder.blocks), max_running or _max_running(chunk_rows)
    share = (
        1 if fill else 0.97 * blocks / (blocks + 1)
    )  # growing may hold one layer twice, and allocators round up
    max_pages = [
        min(
            max(one, int((one + spare * part // needs.cache(usual)) * share)),
            max_running * max(-(-context // PAGE_SIZE) + 1, one),
        )
        for one, part in zip(needs.pages(chunk_rows, context), usual, strict=True)
    ]
    first_pages = max_pages if fill else needs.pages(chunk_rows, min(context, _FIRST_CACHE_TOKENS))
    return MemoryPlan(
        context=context,
        chunk_rows=chunk_rows,
        mixed_rows=None if on_cpu or scheme else _mixed_rows(family.decoder, chunk_rows),
        encoder_budget=_CPU_ENCODER_BUDGET if on_cpu else _ENCODED_CHUNKS * chunk_rows,
        max_running=max_running,
        first_pages=tuple(first_pages),
        max_pages=tuple(max_pages),
        feature_bytes=needs.features(chunk_rows, context),
        working_bytes=working,
        graphs_tower=graphs > 0,
        lookahead=needs.lookahead,
        first_bytes=needs.weights + working + graphs + needs.cache(first_pages),
        embedding_on_host=needs.embedding_on_host,
    )


def _explain(needs: _Needs, chunk_rows: int, context: int, allowed: int, overhead: int) -> str:
    def gib(size: int) -> str:
        return f"{size / GIB:.2f} GiB"

    options = []
    if (fitting := needs.largest_context(allowed - overhead, chunk_rows)) >= 256:
        options.append(f"context={fitting}")
    for scheme in (Scheme("int8"), Scheme("int4")):
        if (size := replace(needs, scheme=scheme).peak(chunk_rows, context) + overhead) <= allowed:
            source = " of the unquantized checkpoint" if needs.scheme else ""
            options.append(f'quantize="{scheme.kind}"{source} ({gib(size)})')
    total, cache = needs.peak(chunk_rows, context) + overhead, needs.cache(needs.pages(chunk_rows, context))
    remedy = f"What would fit: {', or '.join(options)}." if options else "Use a smaller model or more memory."
    return (
        f"This model needs {gib(total)} with a context of {context} ({gib(needs.weights)} of weights, "
        f"{gib(cache)} of cache), and {gib(allowed)} is available. {remedy}"
    )


def spare_bytes(device: torch.device) -> int:
    """What idle prefixes may take: they leave a quarter of the memory to other programs."""
    free, total = free_and_total(device)
    return free - total // 4


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def release_unused(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()


def reserve_working_memory(device: torch.device, size: int) -> None:
    """Leaves one block in PyTorch's allocator to carve temporaries from.

    Otherwise every new prompt length adds blocks of its own sizes, and the process outgrows its plan.
    """
    if device.type == "cuda":
        torch.empty(size, dtype=torch.uint8, device=device)


class Arena:
    """Packs weights into one block, so that loading's temporaries leave no holes between them."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._free = torch.empty(size, dtype=torch.uint8, device=device)

    def keep(self, value: Any) -> Any:
        """Copies a tensor, or those inside a dataclass, into the block. What no longer fits stays put."""
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{f.name: self.keep(getattr(value, f.name)) for f in fields(value)})
        if not isinstance(value, Tensor) or value.nbytes > len(self._free):
            return value
        kept = self._free[: value.nbytes].view(value.dtype).view(value.shape)
        self._free = self._free[-(-value.nbytes // _ALIGNMENT) * _ALIGNMENT :]
        return kept.copy_(value)
