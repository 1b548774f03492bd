"""Everything that decides how an engine is built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any

import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.unmerged import Adapter
from fastlook._engine.adapters import check_names, open_adapters
from fastlook._engine.drafters import Drafter
from fastlook._engine.settings import whole_number
from fastlook._errors import InputError
from fastlook._models.drafts.head import DraftHead
from fastlook._models.drafts.registry import find_head
from fastlook._models.family import Family
from fastlook._models.registry import family_of
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear
from fastlook._parallel.group import Group
from fastlook._quant.scheme import Scheme
from fastlook._runtime.sampler import Sampler

_MOST_DRAFT_TOKENS = 15


@dataclass(frozen=True)
class EngineConfig:
    """The checkpoint's `weights` may be files, a model in memory or random. `load`'s options come first."""

    checkpoint: Checkpoint
    device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    context: int | None = None
    quantize: str | None = None
    group_size: int | None = None
    max_memory: int | str | None = None
    draft: str | PathLike[str] | Drafter | Callable[[Family], DraftHead] | None = None
    speculate: int | None = None
    tensor_parallel: int = 1
    compile: bool = False
    kv_dtype: str | None = None
    adapters: Mapping[str, str | PathLike[str] | Adapter] | None = None

    group: Group | None = None  # this rank's connection to the others
    describe: Callable[[Checkpoint], Family] = family_of
    ops: Callable[[torch.device, torch.dtype], Ops] | None = None  # in place of the fastest
    sampler: Callable[[Ops, Any, Any], Sampler] | None = None  # given the decoder and the encoder too
    in_place: bool = False  # the weights are on the device already, and must be used where they lie
    prepared: Mapping[str, Linear] = field(default_factory=dict)  # see `Loader`
    reserved: int = 0  # bytes to leave for something else
    graphs_tower: bool = True
    chunk_rows: int | None = None
    max_running: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.compile, bool):
            raise InputError(f"compile must be True or False, not {self.compile!r}.", "compile")
        if whole_number("tensor_parallel", self.tensor_parallel, 1) > 1 and self.compile:
            raise InputError("tensor_parallel and compile do not work together. Keep one of them.", "compile")
        if self.adapters is not None:
            check_names(self.adapters)
        if self.adapters and self.compile:
            raise InputError("adapters and compile do not work together. Keep one of them.", "compile")
        if self.kv_dtype not in (None, "fp8"):
            raise InputError(f'kv_dtype must be "fp8" or left out, not {self.kv_dtype!r}.', "kv_dtype")
        if self.kv_dtype and self.compile:
            raise InputError("kv_dtype and compile do not work together. Keep one of them.", "compile")
        if not isinstance(self.draft, str | PathLike | Drafter | None) and not callable(self.draft):
            raise InputError(
                f'draft must be "mtp", "ngram", "int4", a hub name or a folder, not {self.draft!r}.', "draft"
            )
        if self.speculate is not None:
            if self.draft is None:
                raise InputError('speculate needs a draft=, such as "ngram".', "speculate")
            whole_number("speculate", self.speculate, 1, _MOST_DRAFT_TOKENS)

    @cached_property
    def family(self) -> Family:
        """With one rank's share of the decoder."""
        decoder = self._whole.decoder.shard(self.tensor_parallel)
        return replace(
            self._whole, decoder=replace(decoder, draft_caches=self.head.caches if self.head else ())
        )

    @cached_property
    def _whole(self) -> Family:
        whole = self.describe(self.checkpoint)
        return replace(whole, decoder=whole.decoder.with_fp8_cache()) if self.kv_dtype else whole

    @cached_property
    def head(self) -> DraftHead | None:
        if isinstance(self.draft, Drafter | None):
            return None
        head = (
            self.draft(self._whole)
            if callable(self.draft)
            else find_head(self.draft, self.checkpoint, self._whole)
        )
        if head is None:
            return None
        if self.compile or (self.tensor_parallel > 1 and not head.absorbs):
            option = "compile" if self.compile else "tensor_parallel"
            raise InputError(
                f"{option} does not work with the draft head of {head.name}. Keep one of them.", "draft"
            )
        if self.speculate:
            head.draft_tokens = whole_number(
                "speculate", self.speculate, 1, head.block_rows - 1 or _MOST_DRAFT_TOKENS
            )
        return head

    @cached_property
    def unmerged(self) -> list[Adapter]:
        return open_adapters(self.adapters, self.checkpoint, self.family) if self.adapters else []

    @cached_property
    def scheme(self) -> Scheme | None:
        """What `quantize` asks for, unless the checkpoint is stored that way."""
        if self.quantize is None:
            if self.group_size is not None:
                raise InputError('group_size needs quantize="int4" or "int8".', "group_size")
            return None
        asked, stored = Scheme(self.quantize, self.group_size), self.checkpoint.scheme  # type: ignore[arg-type]
        if stored and (stored.kind != asked.kind or self.group_size not in (None, stored.group_size)):
            raise InputError(
                f"This checkpoint is already {stored.kind}. Load it without quantize=.", "quantize"
            )
        return None if stored else asked
