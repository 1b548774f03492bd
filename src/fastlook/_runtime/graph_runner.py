"""The public way to run any PyTorch step from CUDA graphs."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import chain
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fastlook._errors import InputError
from fastlook._ops.graphs import GraphPool

P = ParamSpec("P")
R = TypeVar("R")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, Enum, torch.dtype, torch.device)


class _Recording(NamedTuple):
    result: Any
    written: list[int]  # the copied inputs that the function changes in place
    static: list[Any]  # kept alive, since the graph points into them


class _Call:
    """One call's arguments, sorted into tensors to copy, things used in place, and what picks the graph."""

    def __init__(self, arguments: dict[int | str, Any], static: Collection[int | str]) -> None:
        self._in_place = {name: value for name, value in arguments.items() if name in static}
        others = {name: value for name, value in arguments.items() if name not in static}
        self._leaves, self._structure = pytree.tree_flatten(others)
        self._names = list(arguments)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.static = pytree.tree_leaves(self._in_place)

    def key(self) -> Hashable:
        def by_value(leaf: Any) -> Hashable:
            if isinstance(leaf, Tensor) and leaf.is_cuda:
                return leaf.shape, leaf.dtype, leaf.device
            if isinstance(leaf, _PLAIN):
                return type(leaf).__name__, leaf
            what = "tensor that is not on the GPU" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise InputError(
                f"A graph cannot take a {what} as a changing argument. Pass CUDA tensors and plain values, "
                "or name the argument in static= if the step uses it in place."
            )

        def by_place(leaf: Any) -> Hashable:
            if isinstance(leaf, Tensor):
                return leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype
            return by_value(leaf) if isinstance(leaf, _PLAIN) else id(leaf)

        return self._structure, *self._in_place, *map(by_value, self._leaves), *map(by_place, self.static)

    def with_tensors(self, tensors: Iterator[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        values = pytree.tree_unflatten(leaves, self._structure) | self._in_place
        positional = [values[name] for name in self._names if isinstance(name, int)]
        return positional, {name: values[name] for name in self._names if isinstance(name, str)}


class _RefuseHostWork(TorchDispatchMode):
    """Stops at an operation that would spoil a capture, while the capture can still be ended cleanly."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_gpu = any(tensor.is_cuda for tensor in tensors)
        indexes = func is torch.ops.aten.index.Tensor
        by_mask = indexes and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        sized = torch.Tag.dynamic_output_shape in func.tags and not indexes and not kwargs.get("output_size")
        devices = {tensor.device.type for tensor in tensors}
        if kwargs.get("device"):
            devices.add(torch.device(kwargs["device"]).type)
        if on_gpu and torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError("it reads a tensor's value on the host, as .item() or `if tensor:` does")
        if on_gpu and (by_mask or sized):
            raise RuntimeError(f"the shape of the result of {func} depends on the data")
        if len(devices) > 1 and func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            raise RuntimeError("it copies between the host and the GPU")
        return func(*args, **kwargs)


class GraphRunner(Generic[P, R]):
    """Calls a function or module through CUDA graphs, one for each set of shapes and plain values.

    `static` names arguments, by name or position, that are used in place and never copied. Results are
    copies unless `copy_outputs` is False; then they last until the next call. docs/graphs.md has the rules.
    """

    def __init__(
        self,
        function: Callable[P, R],
        *,
        static: Collection[int | str] = (),
        max_graphs: int = 32,
        copy_outputs: bool = True,
    ) -> None:
        if not isinstance(max_graphs, int) or max_graphs < 1:
            raise InputError(f"max_graphs must be a whole number above 0, not {max_graphs!r}.", "max_graphs")
        self._function = function
        self._static = _by_name_and_position(function, [static] if isinstance(static, str) else static)
        self._max_graphs = max_graphs
        self._copy_outputs = copy_outputs
        self._graphs: GraphPool[_Recording] | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        with torch.no_grad():
            if not torch.cuda.is_available():
                return self._function(*args, **kwargs)
            call = _Call(dict(chain(enumerate(args), kwargs.items())), self._static)
            if self._graphs is None and (device := self._gpu_among(call.tensors, call.static)):
                self._graphs = GraphPool(device, self._max_graphs)
            if self._graphs is not None and (captured := self._graphs.find(call.key())):
                recording = captured.replay(call.tensors)
                for index in recording.written:
                    call.tensors[index].copy_(captured.inputs[index])
                return self._result_of(recording)
            result = self._function(*args, **kwargs)
            if self._graphs is None and (device := self._gpu_among(pytree.tree_leaves(result))):
                self._graphs = GraphPool(device, self._max_graphs)
            if self._graphs is not None:
                self._capture(self._graphs, call)
            return result

    def _gpu_among(self, *groups: list[Any]) -> torch.device | None:
        module = self._function if isinstance(self._function, torch.nn.Module) else torch.nn.Module()
        leaves = chain(*groups, module.parameters(), module.buffers())
        return next((leaf.device for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_cuda), None)

    def _capture(self, graphs: GraphPool[_Recording], call: _Call) -> None:
        def record(*inputs: Tensor) -> _Recording:
            args, kwargs = call.with_tensors(iter(inputs))
            with _RefuseHostWork():
                result = self._function(*args, **kwargs)
            return _Recording(result, [i for i, tensor in enumerate(inputs) if tensor._version], call.static)

        try:
            graphs.capture(call.key(), record, call.tensors)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(
                f"This step ran once, but cannot be captured in a CUDA graph: {str(error).splitlines()[0]}. "
                "Move that part out of the step, or do it with tensors of fixed shape."
            ) from error

    def _result_of(self, recording: _Recording) -> Any:
        in_place = {id(leaf) for leaf in recording.static}

        def copied(leaf: Any) -> Any:
            return leaf.clone() if isinstance(leaf, Tensor) and id(leaf) not in in_place else leaf

        if not self._copy_outputs:
            return recording.result
        return pytree.tree_map(copied, recording.result, is_leaf=lambda leaf: id(leaf) in in_place)


def _by_name_and_position(function: Callable[..., Any], static: Collection[int | str]) -> set[int | str]:
    """A static argument stays static whichever way a call passes it."""
    both = set(static)
    with suppress(TypeError, ValueError):  # builtins have no signature
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        for position, parameter in enumerate(parameters):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and both & {position, parameter.name}:
                both |= {position, parameter.name}
    return both
