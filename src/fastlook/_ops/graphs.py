"""A bounded set of CUDA graphs in one memory pool. The engine and `GraphRunner` both rest on it."""

import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fastlook._errors import FastlookWarning

R = TypeVar("R")
GRAPH_ROWS = (1, 2, 3, 4, 5, 8, 16, 24, 32, 40, 48, 64, 96, 128, 160, 192, 224, 256)  # of a step
_ATTEMPTS = 3
_RECENT_CALLS, _USUAL_CALLS, _MOST_USUAL = 8, 3, 3  # so that no mix of keys can keep evicting one another


class Captured(NamedTuple, Generic[R]):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: R

    def replay(self, tensors: Sequence[Tensor]) -> R:
        """The result is valid until any graph of the same pool is replayed."""
        for held, tensor in zip(self.inputs, tensors, strict=True):
            if held is not tensor:
                held.copy_(tensor)
        self.graph.replay()
        return self.output


class GraphPool(Generic[R]):
    """Callers run a function for real before they capture it. That run is the warm-up, and since capturing
    runs nothing on the device, no state advances twice.
    """

    def __init__(self, device: torch.device, capacity: int) -> None:
        self.frozen = False  # whether `run` has stopped capturing
        self._clearings = 0
        self._capacity = capacity
        self._stream = torch.cuda.Stream(device)
        self._recent: deque[Hashable] = deque(maxlen=_RECENT_CALLS)
        self._usual: list[Hashable] = []
        self._captured: OrderedDict[Hashable, Captured[R]] = OrderedDict()  # longest unused first

    def __len__(self) -> int:
        return len(self._captured)

    def find(self, key: Hashable) -> Captured[R] | None:
        if key in self._captured:
            self._captured.move_to_end(key)
        return self._captured.get(key)

    def capture(self, key: Hashable, function: Callable[..., R], like: Sequence[Tensor]) -> None:
        with torch.inference_mode(False):  # so that they can be written to in any mode
            inputs = [torch.empty_like(tensor, requires_grad=False) for tensor in like]
        graph = torch.cuda.CUDAGraph()
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # other threads may work on
            try:
                output = function(*inputs)
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        self._captured[key] = Captured(graph, inputs, output)
        if len(self._captured) > self._capacity:
            self._captured.popitem(last=False)

    def run(self, key: Hashable, function: Callable[..., R], inputs: Sequence[Tensor]) -> R:
        """A capture that fails is only warned of, and is tried again with the next call."""
        if captured := self.find(key):
            return captured.replay(inputs)
        result = function(*inputs)
        if self.frozen:
            return result
        try:
            self.capture(key, function, inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # as when another thread synchronizes the whole device
            cause = str(error).splitlines()[0]
            message = f"A CUDA graph could not be captured ({cause}). It will be tried again."
            warnings.warn(message, FastlookWarning, stacklevel=1)
            self.clear()  # their pool may be left half-open
        return result

    def is_usual(self, key: Hashable) -> bool:
        """For work of any shape, of which only the few that keep coming are worth a graph."""
        self._recent.append(key)
        if key in self._usual:
            self._usual.remove(key)
        elif self.frozen or self._recent.count(key) < _USUAL_CALLS:
            return False
        self._usual.append(key)
        if len(self._usual) > _MOST_USUAL:
            self._captured.pop(self._usual.pop(0), None)
        return True

    def capture_ahead(self, run_all: Callable[[], None]) -> None:
        """Captures what `run_all` runs, and nothing later. Another thread may spoil a few attempts."""
        for _ in range(_ATTEMPTS):
            clearings = self._clearings
            run_all()
            if clearings == self._clearings:
                self.frozen = True
                return

    def clear(self) -> None:
        """Call when a tensor that the graphs use in place is about to move."""
        torch.cuda.current_stream(self._stream.device).synchronize()
        self._captured.clear()
        self._clearings += 1
        self.frozen = False
