"""The connection between ranks. It has process groups of its own, and leaves torch's default one alone."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_STEP_TIMEOUT = timedelta(minutes=5)  # for a rank that freezes; one that dies is noticed at once
_IDLE_TIMEOUT = timedelta(days=3650)  # a follower waits for requests
_FRAME_BYTES = 256  # holds the call of a decoding step


class RankFailure(BaseException):
    """Ranks that are out of step cannot recover, so this passes the handlers that would try again."""


class Group:
    """`devices` are those of the ranks on this machine."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, devices: Sequence[torch.device]
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.sharing = devices.count(device)  # ranks that draw on this device's memory
        self.is_on_device = device.type == "cuda" and self.sharing == 1  # NCCL takes one rank a GPU
        self.on_close: Callable[[], None] = lambda: None
        self._is_local = len(devices) == size
        self._store = store
        self._lost: str | None = None
        self._host: Any = None
        self._nccl: Any = None

    def connect(self) -> None:
        self.gather("started", None)  # connecting would wait for a dead rank until its timeout
        store = dist.PrefixStore("gloo", self._store)
        gloo: Any = dist.ProcessGroupGloo
        timeout = _IDLE_TIMEOUT if self.rank else _STEP_TIMEOUT
        if self._is_local:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
            self._host = gloo(store, self.rank, self.size, options)
        else:
            self._host = gloo(store, self.rank, self.size, timeout)
        if self.is_on_device:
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

    def send(self, *call: Any) -> None:
        """From rank 0 to all others. Tensors stay on the device, and the rest travels as JSON."""
        described = [
            {"shape": x.shape, "dtype": str(x.dtype)[6:]} if isinstance(x, Tensor) else x for x in call
        ]
        text = json.dumps(described).encode()
        frames = torch.frombuffer(
            bytearray((b"%8d" % len(text) + text).ljust(_FRAME_BYTES)), dtype=torch.uint8
        )
        for frame in frames.tensor_split([_FRAME_BYTES]):
            self._broadcast(self._host, frame)
        for tensor in (x for x in call if isinstance(x, Tensor)):
            self._broadcast(self._nccl or self._host, tensor.contiguous())

    def receive(self) -> list[Any]:
        """Nothing means that rank 0 has closed."""
        first = self._broadcast(self._host, torch.empty(_FRAME_BYTES, dtype=torch.uint8)).numpy().tobytes()
        rest = self._broadcast(
            self._host, torch.empty(max(int(first[:8]) + 8 - _FRAME_BYTES, 0), dtype=torch.uint8)
        )
        call = json.loads(first[8:] + rest.numpy().tobytes())
        for at, x in enumerate(call):
            if isinstance(x, dict):
                tensor = torch.empty(x["shape"], dtype=getattr(torch, x["dtype"]), device=self.device)
                call[at] = self._broadcast(self._nccl or self._host, tensor)
        return call

    def _broadcast(self, backend: Any, tensor: Tensor) -> Tensor:
        if tensor.numel():
            backend.broadcast(tensor, 0).wait()
        return tensor

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """In place. With NCCL only the stream waits, so a graph can hold it."""
        (self._nccl or self._host).allreduce([tensor]).wait()
        return tensor

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """What fails inside leaves the ranks out of step."""
        try:
            yield
        except Exception as error:
            self.lose(self.failure() or f"a rank died, or a step failed ({error})")
            raise RankFailure(self._lost) from error

    def check(self) -> None:
        """Call once a step has ended: an aborted NCCL call leaves wrong numbers and raises nothing."""
        if self._lost:
            raise RankFailure(self.failure())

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

    def close(self) -> None:
        if self._host and self.is_whole and not self.rank and not self.failure():
            with suppress(RuntimeError):  # a rank has died unnoticed
                self.send()
        nccl, self._host, self._nccl = self._nccl, None, None
        if nccl:
            nccl.abort()  # a graceful end would wait for ranks that may be gone
        self.on_close()
