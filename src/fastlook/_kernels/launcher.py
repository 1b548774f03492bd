"""Loads compiled programs and launches their kernels on PyTorch's current stream."""

import ctypes
import struct
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastlook._kernels.compiler import Program, cached_binary, checked

Argument = Tensor | int | float | bytes | None  # bytes come last, and fill a struct
MAX_STRUCT_BYTES = 2560  # holds the inputs of a step of 64 rows
_MAX_ARGUMENTS = 16
_FLOAT, _WORD = struct.Struct("<f4x"), struct.Struct("<q")


class Card(NamedTuple):
    architecture: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # per multiprocessor
    is_integrated: bool = False  # its memory is the host's

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        found = torch.cuda.get_device_properties(device)
        return cls(
            10 * found.major + found.minor,
            found.multi_processor_count,
            found.shared_memory_per_multiprocessor,
            bool(found.is_integrated),
        )


class Kernel(NamedTuple):
    program: Program
    name: str
    threads: int
    shared_bytes: int = 0


def pack_arguments(arguments: tuple[Argument, ...]) -> bytes:
    """Eight little-endian bytes each, of which a parameter takes as many as its type has."""
    return b"".join(
        [
            _WORD.pack(value.data_ptr())
            if isinstance(value, Tensor)
            else _FLOAT.pack(value)
            if isinstance(value, float)
            else value
            if isinstance(value, bytes)
            else _WORD.pack(value or 0)
            for value in arguments
        ]
    )


@lru_cache(maxsize=1024)
def _tensor_map(address: int, rows: int, columns: int) -> bytes:
    from cuda.bindings import driver

    long, short = driver.cuuint64_t, driver.cuuint32_t
    described = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            *(short(2), address, [long(columns), long(rows)], [long(2 * columns)]),
            *([short(64), short(128)], [short(1), short(1)]),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(described.getPtr(), 128)


class Launcher:
    """For one device and dtype, used by one thread at a time."""

    def __init__(self, card: Card, device: torch.device, dtype: torch.dtype, pdl: bool) -> None:
        self.card = card
        self.device = device
        self.dtype = dtype
        self.pdl = pdl
        self.modules: dict[Program, Any] = {}
        self._functions: dict[Kernel, Any] = {}
        self._note: Callable[[Program], None] | None = None
        self._arguments = ctypes.create_string_buffer(8 * _MAX_ARGUMENTS + MAX_STRUCT_BYTES)
        first = ctypes.addressof(self._arguments)
        self._pointers = (ctypes.c_void_p * _MAX_ARGUMENTS)(*range(first, first + 8 * _MAX_ARGUMENTS, 8))

    def __call__(self, kernel: Kernel, grid: tuple[int, ...], *arguments: Argument) -> None:
        if self._note:
            self._note(kernel.program)
        elif all(grid):
            self._arguments.raw = pack_arguments(arguments)
            self._launch(kernel, (*grid, 1, 1)[:3])

    def compile_ahead(self, warm_up: Callable[[], None]) -> None:
        """Runs `warm_up` with its launches noted instead of made, while other threads compile them."""
        binaries: dict[Program, Future[bytes]] = {}
        pool = ThreadPoolExecutor()

        def note(program: Program) -> None:
            if program not in binaries and program not in self.modules:
                binaries[program] = pool.submit(self._compile, program)

        self._note = note
        try:
            warm_up()
            for program, binary in binaries.items():
                self.modules[program] = self._load(binary.result())
        finally:
            self._note = None
            pool.shutdown(cancel_futures=True)  # so that a failure is not kept waiting

    def tensor_map(self, matrix: Tensor) -> bytes:
        """How boxes.cuh finds a contiguous 16-bit matrix."""
        return b"" if self._note else _tensor_map(matrix.data_ptr(), *matrix.shape)

    def complete(self, program: Program) -> Program:
        return program.extended(BF16=self.dtype == torch.bfloat16, PDL=self.pdl)

    def _compile(self, program: Program) -> bytes:
        return cached_binary(self.complete(program), self.card.architecture, str(torch.version.cuda))

    def _load(self, binary: bytes) -> Any:
        from cuda.bindings import driver

        torch.cuda.set_device(self.device)  # gives this thread a context
        return checked(driver.cuModuleLoadData(binary))

    def _function(self, kernel: Kernel) -> Any:
        from cuda.bindings import driver

        if kernel.program not in self.modules:
            self.modules[kernel.program] = self._load(self._compile(kernel.program))
        function = checked(driver.cuModuleGetFunction(self.modules[kernel.program], kernel.name.encode()))
        names = driver.CUfunction_attribute
        checked(
            driver.cuFuncSetAttribute(
                function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes
            )
        )
        if kernel.shared_bytes:  # kernels overlap only if they agree on how L1 and shared memory are divided
            checked(
                driver.cuFuncSetAttribute(
                    function, names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100
                )
            )
        config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        if self.pdl:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        self._functions[kernel] = driver.cuLaunchKernelEx, config, function
        return self._functions[kernel]

    def _launch(self, kernel: Kernel, grid: tuple[int, ...]) -> None:
        launch, config, function = self._functions.get(kernel) or self._function(kernel)
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.hStream = torch._C._cuda_getCurrentRawStream(self.device.index)
        checked(launch(config, function, ctypes.addressof(self._pointers), 0))
