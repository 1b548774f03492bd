"""Launches the kernels of elementwise.cu."""

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Argument, Kernel, Launcher

_PROGRAM = Program("elementwise.cu")
_THREADS = 256


def for_each(launcher: Launcher, name: str, count: int, *arguments: Argument) -> None:
    """Runs a kernel with one thread for each of `count` items."""
    launcher(Kernel(_PROGRAM, name, _THREADS), (-(-count // _THREADS),), count, *arguments)
