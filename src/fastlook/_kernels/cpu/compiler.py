"""Turns kernels into machine code with llvmlite, which is LLVM as a wheel, and keeps it on disk."""

import ctypes
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from fastlook._kernels.cpu.code import Code
from fastlook._kernels.cpu.processor import Processor, fork_address
from fastlook._kernels.disk_cache import kept

_ENTRY = "kernel"
Function = Callable[..., None]  # takes the number of threads, then the kernel's own arguments
Call = tuple[int, ...]  # a kernel's address, then its own arguments


class Kernel(Protocol):
    """A frozen dataclass of constants. They follow from the model, never from a request."""

    def write(self, code: Code) -> None: ...


class Compiler:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._functions: dict[Kernel, Function] = {}
        self._calls: list[Call] | None = None

    def function(self, kernel: Kernel) -> Function:
        """Calling it releases the GIL."""
        return self._functions.get(kernel) or self._functions.setdefault(kernel, self._load(kernel))

    @contextmanager
    def recording(self) -> Iterator[list[Call]]:
        """Lists the calls that are made meanwhile."""
        self._calls = []
        try:
            yield self._calls
        finally:
            self._calls = None

    def _load(self, kernel: Kernel) -> Function:
        import llvmlite.binding as llvm

        stored = self._cached(kernel)
        llvm.add_symbol(self.processor.fork, fork_address(self.processor.fork))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(self.processor))
        engine.add_object_file(llvm.ObjectFileRef.from_data(stored[1:]))
        engine.finalize_object()
        # Addresses and integers travel in the same registers.
        address = engine.get_function_address(_ENTRY)
        native: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * stored[0])(address)
        native.engine = engine  # which owns the machine code

        def function(*arguments: int) -> None:
            if self._calls is not None:
                self._calls.append((address, *arguments[1:]))
            native(*arguments)

        return function

    def _cached(self, kernel: Kernel) -> bytes:
        import llvmlite

        cpu = self.processor
        identity = (kernel, cpu.triple, cpu.name, sorted(cpu.features), cpu.fork, llvmlite.__version__)
        return kept("cpu", repr(identity).encode() + _sources_digest(), lambda: compile_kernel(kernel, cpu))


def compile_kernel(kernel: Kernel, processor: Processor) -> bytes:
    """One byte that counts the arguments, then an object file."""
    import llvmlite.binding as llvm

    code = Code(processor)
    kernel.write(code)
    machine = _target_machine(processor)
    with llvm.create_context() as context, llvm.parse_assembly(code.finish(_ENTRY), context) as module:
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        # The kernels are vectorized and unrolled as written; more of either only takes time.
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        return bytes([len(code.parameters)]) + machine.emit_object(module)


def _target_machine(processor: Processor) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # A name would imply features that a virtual machine may have turned off.
    name = "x86-64" if processor.is_x86 else "generic"
    features = ",".join(f"+{feature}" for feature in sorted(processor.features))
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(cpu=name, features=features, opt=2, jit=True)


@cache
def _sources_digest() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
