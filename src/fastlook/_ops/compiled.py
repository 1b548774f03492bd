"""The reference operations through `torch.compile(fullgraph=True)`, with shapes taken from tensors."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode

from fastlook._errors import LoadError
from fastlook._ops import reference_attention
from fastlook._ops.reference import Ops
from fastlook._ops.types import PAGE_SIZE, Attention, Batch, Run

BACKEND: str | Callable[..., Any] = "inductor"
_ONE_LONG_RUN = (Run(0, 0, 0, 0),)  # its sizes are in the tensors: as Python numbers they would recompile


class CompiledOps(Ops):
    copies_caches = True  # while the compiler tunes its kernels
    batches_pictures = False  # their sizes would be Python numbers

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        if device.type == "cpu" and BACKEND == "inductor":
            _require_compiler()
        if device.type == "cpu":
            # Without a GPU, torch 2.11 crashes once the first thread to use this mode ends, as ours would.
            with FakeTensorMode():
                pass
        self._regions: dict[tuple[Any, ...], Callable[..., Tensor]] = {}

    def compile_kernels(self, warm_up: Callable[..., None]) -> None:
        # The compiler tunes its loops for the first sizes that it sees, so those are typical ones.
        warm_up((200, 4, 1), ((1000, 1000, None), (1000, 1000, 1)))

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """A function has one graph for all first dimensions above 1, and another where one of them is 1."""
        if torch.compiler.is_dynamo_compiling():
            return function(*arguments)
        inputs = [_varying(each) if isinstance(each, Tensor) else each for each in arguments]
        ones = tuple(len(each) == 1 for each in inputs if isinstance(each, Tensor))
        key = getattr(function, "__code__", type(function)), ones
        if key not in self._regions:
            # Graphs are kept, and counted against a small limit, by code object: so each gets its own.
            own = FunctionType(_call.__code__.replace(), globals())
            self._regions[key] = torch.compile(own, fullgraph=True, dynamic=False, backend=BACKEND)
        return self._regions[key](function, *inputs)

    def run_block(
        self, block: Any, cache: Tensor, batch: Batch, wanted: Tensor | None, *rows: Tensor
    ) -> Tensor:
        """Cuts the batch into its short rows and each long run. Blocks of a kind share their graphs."""
        pieces: list[Any] = (
            [(_decode, slice(batch.short_rows), batch.page_tables)] if batch.short_rows else []
        )
        for run in batch.long_runs:
            own = batch.page_tables[:, run.table, None, : -(-(run.cached + run.rows) // PAGE_SIZE)]
            pieces.append((_prefill, slice(run.first_row, run.first_row + run.rows), own))
        parts = []
        for function, part, pages in pieces:
            pages = F.pad(
                pages, (0, max(2 - pages.shape[2], 0))
            )  # a width of 1 would need a graph of its own
            inputs = cache, batch.fields.T[part], pages.permute(2, 0, 1), *(each[part] for each in rows)
            parts.append(self.run(function, block, self, *inputs))
        hidden = parts[0] if len(parts) == 1 else torch.cat(parts)
        return hidden if wanted is None else hidden[wanted]

    def merge_features(self, hidden: Tensor, rows: Tensor, features: Tensor) -> None:
        if len(rows) == 1:  # not worth graphs of its own
            super().merge_features(hidden, rows, features)
        else:
            self.run(_merge, hidden, rows, features)

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        """A batch is short rows only, or else one long run whose pages are the whole page table."""
        queries = qkv[:, : attention.heads]
        if not batch.long_runs:
            return reference_attention.paged(queries, attention, cache, batch).flatten(1)
        held = cache[batch.pages[attention.group][0]].permute(1, 2, 0, 3, 4).flatten(2, 3)
        ahead = batch.ahead if attention.two_way else None
        seen = reference_attention.visible(batch.lengths, held.shape[2], attention, ahead)
        held = held.masked_fill(
            ~seen.any(0)[:, None], 0
        )  # freed pages, and the last one's end, may hold NaNs
        keys, values = held.repeat_interleave(attention.heads // attention.kv_heads, 1)[:, None].unbind()
        out = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, seen, scale=attention.scale
        )
        return out[0].transpose(0, 1).flatten(1)

    def place_windows(self, sizes: list[int], longest: int) -> Tensor:
        """Each window's rows, [windows, longest], padded with -1."""
        counts, within = np.array(sizes)[:, None], np.arange(longest)
        return self.upload(np.where(within < counts, counts.cumsum(0) - counts + within, -1))

    def attend_windows(self, queries: Tensor, keys: Tensor, values: Tensor, sizes: Any) -> Tensor:
        """`sizes` is what `place_windows` made of them."""
        is_row, padded = sizes >= 0, sizes.clamp(min=0)
        q, k, v = (x[padded].transpose(1, 2) for x in (queries, keys, values))
        out = F.scaled_dot_product_attention(q, k, v, is_row[:, None, None]).transpose(1, 2).flatten(0, 1)
        places = torch.where(is_row, sizes, len(queries)).flatten()  # padding goes to a spare row
        return out.new_empty(len(queries) + 1, *out.shape[1:]).index_copy(0, places, out)[:-1]


def _decode(block: Any, ops: Ops, *inputs: Tensor, runs: tuple[Run, ...] = ()) -> Tensor:
    cache, fields, pages, hidden, *rest = inputs
    return block(ops, cache, Batch(fields.T, pages.permute(1, 2, 0), runs), None, hidden.clone(), *rest)


def _prefill(*arguments: Any) -> Tensor:
    return _decode(*arguments, runs=_ONE_LONG_RUN)


def _call(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments)


def _merge(hidden: Tensor, rows: Tensor, features: Tensor) -> Tensor:
    return hidden.index_copy_(0, rows, features)


def _varying(tensor: Tensor) -> Tensor:
    """The same memory if it is contiguous, with the strides of a new tensor, which graphs check."""
    tensor = tensor.contiguous().view(-1).view(tensor.shape)
    if len(tensor) > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _require_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        raise LoadError(
            "compile=True needs a C++ compiler, and none works here. Install g++ or clang++ (the variable "
            "CXX names the one to use), or load the model without compile=."
        ) from None
