"""What the kernels need to know about a processor, and about the threads that PyTorch runs on it."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache

import torch

_FORKS = ("GOMP_parallel", "__kmpc_fork_call")  # how GNU's and LLVM's OpenMP start work on their threads


class UnsupportedError(Exception):
    """The kernels cannot run here. The text completes "fastlook's kernels ..."."""


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: frozenset[str]
    fork: str = _FORKS[0]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """Floats in a vector. Arm's registers are used in pairs."""
        return 16 if "avx512bw" in self.features else 8

    @property
    def registers(self) -> int:
        return 32 if self.lanes == 16 else 16

    @property
    def multiplies_bfloat16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def has_matrix_unit(self) -> bool:
        return "amx-bf16" in self.features and self.multiplies_bfloat16


def fork_address(name: str) -> int | None:
    """Kernels borrow PyTorch's threads: a second pool would fight with the first, which spins when idle."""
    function = getattr(_pytorch(), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


@cache
def _pytorch() -> ctypes.CDLL:
    """Symbols are also found in the libraries that it links to."""
    return ctypes.CDLL(torch._C.__file__)


@cache
def this_processor() -> Processor:
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError):
        raise UnsupportedError("need `pip install llvmlite`") from None
    triple = llvm.get_process_triple()
    if sys.platform not in ("linux", "darwin") or not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise UnsupportedError("need Linux or macOS on x86-64 or 64-bit Arm")
    try:
        llvm.check_jit_execution()
    except OSError:
        raise UnsupportedError("need executable memory, which this system's policy refuses") from None
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # some systems do not list them; the processor's name then implies them
        features = frozenset()
    if triple.startswith("x86_64") and not features >= {"avx2", "fma", "f16c"}:
        raise UnsupportedError("need a processor with AVX2")
    if "amx-bf16" in features and not torch.cpu._init_amx():  # a process must ask Linux for the registers
        features -= {"amx-bf16"}
    fork = next(filter(fork_address, _FORKS), None)
    if not fork:
        raise UnsupportedError("need a PyTorch that was built with OpenMP")
    return Processor(triple, llvm.get_host_cpu_name(), features, fork)


def obstacle_to_cpu_kernels() -> str | None:
    try:
        this_processor()
    except UnsupportedError as error:
        return str(error)
    return None
