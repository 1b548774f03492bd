"""Tensor parallelism: rank 0 is an ordinary engine, and each other rank a runner that follows it.

Run as a module, it is one of the ranks that `launcher.Children` starts.
"""

import json
import os
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from fastlook import _process
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.builder import explaining_memory, load_runner, plan_engine
from fastlook._engine.config import EngineConfig
from fastlook._engine.devices import choose_device
from fastlook._errors import LoadError
from fastlook._parallel import launcher
from fastlook._parallel.group import Group, RankFailure

T = TypeVar("T")
_SHARED_OPTIONS = ("dtype", "context", "quantize", "group_size", "max_memory", "tensor_parallel", "kv_dtype")


def start_ranks(config: EngineConfig, places: dict[str, Any]) -> Group:
    """`places` are the arguments of `open_checkpoint`. Under torchrun, this returns only on rank 0."""
    config.family, config.unmerged  # noqa: B018  # refuses what does not fit, before any process starts
    device, size = choose_device(config.device), config.tensor_parallel
    group = launcher.torchrun_group(device, size)
    if group is None:
        names = (*_SHARED_OPTIONS, *["draft"] * bool(config.head))  # a head's cache is part of the plan
        request = {
            "places": {name: place and os.fspath(place) for name, place in places.items()},
            "options": {name: _plain(getattr(config, name)) for name in names}
            | {"adapters": {name: str(place) for name, place in (config.adapters or {}).items()}},
        }
        return launcher.Children(request, launcher.devices_for(device, size)).group
    if group.rank:
        _follow(group, lambda: config)
        raise SystemExit(0)
    return group


def lead(config: EngineConfig, group: Group, build: Callable[[EngineConfig], T]) -> T:
    try:
        group.connect()
        return build(replace(config, group=group))
    except BaseException as error:
        group.report(error)
        group.close()
        if isinstance(error, RankFailure):
            raise LoadError(f"The model did not load, since {error}") from None
        raise


def _follow(group: Group, configure: Callable[[], EngineConfig]) -> None:
    try:
        with (
            torch.inference_mode(),
            torch.cuda.device(group.device) if group.device.type == "cuda" else nullcontext(),
        ):
            config = replace(configure(), group=group)
            group.connect()
            runner = load_runner(plan_engine(config))
            with explaining_memory(group.device):
                runner.warm_up()
            runner.follow()
    except (Exception, RankFailure) as error:
        with suppress(RuntimeError, OSError):  # the store may have gone with rank 0
            group.report(error)
        raise LoadError(f"Rank {group.rank} stopped: {error}") from error
    finally:
        group.close()


def _plain(value: Any) -> Any:
    """As JSON holds it. A value that is wrong fails on rank 0, which has the original."""
    if value is None or isinstance(value, str | int):
        return value
    return value.__index__() if hasattr(value, "__index__") else str(value)


def _end_with_parent(folder: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    orders = json.loads(sys.argv[1])
    threading.Thread(target=_end_with_parent, args=(Path(orders["folder"]),), daemon=True).start()
    _process.claim()
    own = launcher.local_group(
        Path(orders["folder"]), orders["rank"], list(map(torch.device, orders["devices"]))
    )
    with suppress(LoadError):  # rank 0 shows it
        _follow(own, lambda: EngineConfig(open_checkpoint(**orders["places"]), **orders["options"]))
        os._exit(0)
    os._exit(1)
