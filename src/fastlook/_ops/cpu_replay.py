"""What a CUDA graph is to a GPU: the kernel calls of a function are recorded once, then run from a list."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastlook._kernels.cpu.call_list import CallList
from fastlook._kernels.cpu.compiler import Call, Compiler

# These neither read nor write a tensor's values. `__get__` stands for properties, such as `shape`.
_HARMLESS = {"__get__", "__len__", "data_ptr", "dim", "empty", "new_empty", "stride", "view"}


class Recording:
    """It can be replayed on other inputs of the same shapes and strides."""

    def __init__(
        self, compiler: Compiler, calls: list[Call], inputs: Sequence[Tensor], used: list[Tensor]
    ) -> None:
        kernel = CallList(len(inputs), max(map(len, calls)) - 1)
        padded = ((*call, *(0,) * (1 + kernel.arguments - len(call))) for call in calls)
        self._calls = torch.tensor([[_relative(value, inputs) for value in call] for call in padded])
        self._function, self._list = compiler.function(kernel), (self._calls.data_ptr(), len(calls))
        self._buffers = [x for x in used if not _relative(x.data_ptr(), inputs)[0]]

    def replay(self, inputs: Sequence[Tensor]) -> None:
        self._function(torch.get_num_threads(), *self._list, *map(Tensor.data_ptr, inputs))


def record(
    compiler: Compiler, function: Callable[[], Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor, Recording | None]:
    """Runs `function`. There is a recording if kernels did all its work, and it returns the first input."""
    with compiler.recording() as calls, _Watcher() as watcher:
        result = function()
    is_whole = watcher.saw_only_kernels and result is inputs[0]
    return result, Recording(compiler, calls, inputs, watcher.used) if is_whole else None


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        self.saw_only_kernels = True
        self.used: list[Tensor] = []  # whose addresses were taken

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        self.saw_only_kernels &= name in _HARMLESS or (name == "contiguous" and result is args[0])
        if name == "data_ptr":
            self.used.append(args[0])
        return result


def _relative(value: int, inputs: Sequence[Tensor]) -> tuple[int, int]:
    """An argument as `CallList` takes it."""
    for number, x in enumerate(inputs, 1):
        memory = x.untyped_storage()
        if 0 <= value - memory.data_ptr() < memory.nbytes():
            return number, value - x.data_ptr()
    return 0, value
