"""Loads a model over several ranks."""

import os
import weakref
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.answer import Stats
from fastlook._engine.loading import (
    Setup,
    checked_limits,
    explaining_memory,
    load_parts,
    plan_loading,
    scheme_to_apply,
)
from fastlook._engine.model import Model
from fastlook._engine.worker import Worker
from fastlook._errors import LoadError
from fastlook._limits import Limits
from fastlook._models.family import Family
from fastlook._models.registry import FAMILIES, family_of
from fastlook._parallel import launcher, steps
from fastlook._parallel.group import Group, RankFailure
from fastlook._parallel.launcher import Children
from fastlook._parallel.sharding import layers_only, narrow_family, shard_checkpoint
from fastlook._runtime.memory import measure_memory
from fastlook._runtime.runner import Runner


class ParallelModel(Model):
    def __init__(
        self,
        checkpoint: Checkpoint,
        family: Family,
        runner: Runner,
        limits: Limits,
        group: Group,
        children: Children | None,
    ) -> None:
        super().__init__(checkpoint, family, runner, limits)
        self._group, self._children = group, children
        self._stop_worker.detach()
        self._stop_worker = weakref.finalize(
            self, partial(_close, os.getpid(), self._worker, group, children)
        )

    def stats(self) -> Stats:
        stats = super().stats()
        return replace(stats, healthy=stats.healthy and self._group.is_whole)


def load_parallel(
    size: int,
    places: dict[str, Any],
    options: dict[str, Any],
    device: str | torch.device | None,
    limits: Limits | None,
) -> Model:
    """`places` are the arguments of `open_checkpoint`, and `options` those of `plan_loading`.

    Under torchrun, this returns only on rank 0.
    """
    limits = checked_limits(limits)
    checkpoint = open_checkpoint(**places, model_types=FAMILIES)
    narrow_family(family_of(checkpoint), size)  # refuses before any process starts
    children = None
    group = launcher.torchrun_group(device, size)
    loopback = group is None or not launcher.spans_machines()
    if group is None:
        paths = {name: place and os.fspath(place) for name, place in places.items()}
        plain = {name: _plain(value) for name, value in options.items()}
        children = Children({"places": paths, "options": plain}, launcher.devices_for(device, size))
        group = children.group
    elif group.rank:
        serve_as_follower(group, checkpoint, options, loopback)
        raise SystemExit(0)
    try:
        return _lead(group, checkpoint, options, loopback, limits, children)
    except BaseException as error:
        group.report(error)
        _end_ranks(group, children)
        raise


def serve_as_follower(group: Group, checkpoint: Checkpoint, options: dict[str, Any], loopback: bool) -> None:
    on_gpu = torch.cuda.device(group.device) if group.device.type == "cuda" else nullcontext()
    try:
        with torch.inference_mode(), on_gpu:
            group.connect(loopback)
            shard, setup = _plan(group, checkpoint, options)
            with explaining_memory(group.device):
                decoder, _ = load_parts(shard, replace(setup, family=layers_only(setup.family)))
                runner = Runner(decoder, None, None, setup.plan)
                runner.warm_up()
            group.gather("loaded", None)
            steps.follow(runner, group)
    except (Exception, RankFailure) as error:
        with suppress(RuntimeError):  # the store may have gone with rank 0
            group.report(error)
        raise LoadError(f"Rank {group.rank} stopped: {error}") from error
    finally:
        group.disconnect()


def _lead(
    group: Group,
    checkpoint: Checkpoint,
    options: dict[str, Any],
    loopback: bool,
    limits: Limits,
    children: Children | None,
) -> Model:
    try:
        group.connect(loopback)
        shard, setup = _plan(group, checkpoint, options)
        with explaining_memory(group.device):
            decoder, encoder = load_parts(shard, setup)
            with torch.inference_mode():
                runner = steps.LeadingRunner(decoder, setup.family.vision, encoder, setup.plan, group)
            group.gather("loaded", None)
            return ParallelModel(checkpoint, setup.family, runner, limits, group, children)
    except RankFailure as failure:
        raise LoadError(f"The model did not load, since {failure}") from None


def _plan(group: Group, checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Checkpoint, Setup]:
    """Every rank makes the same plan: rank 0's, within the memory of the one that has the least."""

    def measure(device: torch.device, cap: int | None, held: int) -> tuple[int, int]:
        allowed, overhead = measure_memory(device, None, held)
        allowed //= group.sharing
        all_allowed, overheads = zip(
            *group.gather("memory", (min(allowed, cap or allowed), overhead)), strict=True
        )
        return min(all_allowed), max(overheads)

    options, family = dict(options), family_of(checkpoint)
    scheme = scheme_to_apply(checkpoint, options.pop("quantize"), options.pop("group_size"))
    shard = shard_checkpoint(checkpoint, family, scheme, group.rank, group.size)
    narrow = narrow_family(family, group.size)
    setup = plan_loading(shard, narrow, device=group.device, measure=measure, graphs_tower=False, **options)
    choices = group.gather("choices", f"{setup.ops.dtype} on {type(setup.ops).__name__}")
    if len(set(choices)) > 1:
        raise LoadError(
            f"The ranks must be alike, and chose {', '.join(choices)}. Pass a dtype that all run."
        )
    return shard, setup


def _plain(value: Any) -> Any:
    """As JSON holds it. A value that is wrong fails on rank 0, which has the original."""
    if value is None or isinstance(value, str | int):
        return value
    return value.__index__() if hasattr(value, "__index__") else str(value)


def _close(owner: int, worker: Worker, group: Group, children: Children | None) -> None:
    if os.getpid() != owner:  # the end of a forked process must not dismiss its parent's ranks
        return
    worker.close()
    if group.is_whole:
        with suppress(RuntimeError):  # a rank has died unnoticed
            steps.dismiss(group)
    _end_ranks(group, children)


def _end_ranks(group: Group, children: Children | None) -> None:
    group.disconnect()
    if children:
        children.end()
