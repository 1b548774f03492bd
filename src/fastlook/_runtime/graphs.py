"""Captures a function into CUDA graphs and replays them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    """Calls `function(*tensors, **flags)` through one graph per set of shapes and flags.

    The first call with a new key runs the function for real and then captures it, which runs nothing. So
    no state is advanced twice. Graphs share one memory pool: a result is valid until the next call.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device, capacity: int = 64) -> None:
        self._function = function
        self._capacity = capacity
        self._stream = torch.cuda.Stream(device)
        self._captured: OrderedDict[Hashable, _Captured] = OrderedDict()

    def __call__(self, *tensors: Tensor, **flags: Hashable) -> Tensor:
        key = (*(tensor.shape for tensor in tensors), *flags.items())
        captured = self._captured.get(key)
        if captured is None:
            return self._run_and_capture(key, tensors, flags)
        self._captured.move_to_end(key)
        for static, tensor in zip(captured.inputs, tensors, strict=True):
            static.copy_(tensor)
        captured.graph.replay()
        return captured.output

    def clear(self) -> None:
        """Call when a tensor that the function closes over moves."""
        torch.cuda.synchronize(self._stream.device)
        self._captured.clear()

    def _run_and_capture(
        self, key: Hashable, tensors: tuple[Tensor, ...], flags: dict[str, Hashable]
    ) -> Tensor:
        inputs = [torch.empty_like(tensor) for tensor in tensors]
        result = self._function(*tensors, **flags)
        graph = torch.cuda.CUDAGraph()
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        with torch.cuda.stream(self._stream):
            # Other threads may go on using the device meanwhile.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = self._function(*inputs, **flags)
            finally:
                graph.capture_end()
        self._captured[key] = _Captured(graph, inputs, output)
        if len(self._captured) > self._capacity:
            self._captured.popitem(last=False)
        return result
