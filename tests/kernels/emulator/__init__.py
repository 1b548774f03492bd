"""Runs the CUDA kernels' source on the CPU, by compiling it with g++ against another device.cuh."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from fastlook._kernels.compiler import SOURCES
from fastlook._kernels.launcher import Card, Launcher

SMALL_H100 = Card(90, 4, 228 * 1024)  # few multiprocessors, so that small matrices take several rounds
_BUILDS = tempfile.TemporaryDirectory(prefix="fastlook-emulator-")


@cache
def _build(program):
    source = (SOURCES / program.file).read_text()
    for name in re.findall(r'extern "C" __global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(', source):
        source += f'\nextern "C" void run_{name}(unsigned* s, char* a) {{ emulator::launch({name}, s, a); }}'
    library = tempfile.mkstemp(".so", dir=_BUILDS.name)[1]
    flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-fno-gnu-unique"]
    includes = [f"-I{Path(__file__).parent}", f"-I{SOURCES}"]
    command = [
        "g++",
        *flags,
        "-fno-strict-aliasing",
        "-U_FORTIFY_SOURCE",  # which forbids a jump to another stack
        *includes,
        *program.defines,
        "-o",
        library,
        "-xc++",
        "-",
    ]
    subprocess.run(command, input=source.encode(), check=True)
    return ctypes.CDLL(library)


class EmulatedLauncher(Launcher):
    def __init__(self, dtype, card=SMALL_H100):
        super().__init__(card, torch.device("cpu"), dtype, pdl=False)

    def compile_ahead(self, warm_up):
        pass  # g++ is slow, so each program waits for its first launch

    def _launch(self, kernel, grid):
        run = getattr(_build(self.complete(kernel.program)), f"run_{kernel.name}")
        run((ctypes.c_uint * 4)(*grid, kernel.threads), self._arguments)
