"""The connection between ranks. It has process groups of its own, and leaves torch's default one alone."""

import json
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_STEP_TIMEOUT = timedelta(minutes=5)  # for a rank that freezes; one that dies is noticed at once
_IDLE_TIMEOUT = timedelta(days=3650)  # a follower waits for requests


class RankFailure(BaseException):
    """Ranks that are out of step cannot recover, so this passes the handlers that would try again."""


class Group:
    """`devices` are those of the ranks on this machine."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, devices: Sequence[torch.device]
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.sharing = devices.count(device)  # ranks that draw on this device's memory
        self._store = store
        self._lost: str | None = None
        self._host: Any = None
        self._nccl: Any = None

    def connect(self, loopback: bool) -> None:
        self.gather("started", None)  # connecting would wait for a dead rank until its timeout
        store = dist.PrefixStore("gloo", self._store)
        gloo: Any = dist.ProcessGroupGloo
        timeout = _IDLE_TIMEOUT if self.rank else _STEP_TIMEOUT
        if loopback:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
            self._host = gloo(store, self.rank, self.size, options)
        else:
            self._host = gloo(store, self.rank, self.size, timeout)
        if self.device.type == "cuda" and self.sharing == 1:  # NCCL takes one rank a GPU
            nccl = dist.ProcessGroupNCCL
            self._nccl = nccl(dist.PrefixStore("nccl", self._store), self.rank, self.size, nccl.Options())

    def gather(self, name: str, value: Any) -> list[Any]:
        """Every rank's value. It waits however long they take to load, unless one fails."""
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))
        while not self._store.check(keys):
            if failure := self.failure():
                raise RankFailure(failure)
            time.sleep(0.02)
        return [json.loads(self._store.get(key)) for key in keys]

    def broadcast_on_host(self, tensor: Tensor) -> None:
        self._host.broadcast(tensor, 0).wait()

    def broadcast(self, tensor: Tensor) -> None:
        if tensor.numel():
            (self._nccl or self._host).broadcast(tensor, 0).wait()

    def add_up(self, tensor: Tensor) -> None:
        (self._nccl or self._host).allreduce([tensor]).wait()

    def settle(self) -> None:
        """Waits for the step: an aborted NCCL call leaves wrong numbers and raises nothing."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        if self._lost:
            raise RankFailure(self._lost)

    def report(self, error: BaseException) -> None:
        """Tells the other ranks why this one stops. The first reason is kept."""
        self._store.compare_set(
            "failure", "", f"rank {self.rank} failed: {str(error) or type(error).__name__}"
        )

    def lose(self, reason: str) -> None:
        """May be called from any thread."""
        self._lost = self._lost or reason
        if nccl := self._nccl:  # gloo sees the closed socket by itself
            nccl.abort()

    @property
    def is_whole(self) -> bool:
        return self._lost is None

    def failure(self) -> str | None:
        return self._store.get("failure").decode() if self._store.check(["failure"]) else self._lost

    def disconnect(self) -> None:
        nccl, self._host, self._nccl = self._nccl, None, None
        if nccl:
            nccl.abort()  # a graceful end would wait for ranks that may be gone
