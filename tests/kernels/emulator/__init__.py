"""Runs the CUDA kernels' source on the CPU, by compiling it with g++ against another device.cuh."""

import ctypes
import re
import struct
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
    for name in re.findall(r'extern "C" __global__ void\s+(?:__\w+__\(.*?\)\s+)*(\w+)\(', source):
        source += f'\nextern "C" void run_{name}(unsigned* s, char* a) {{ emulator::launch({name}, s, a); }}'
    library = tempfile.mkstemp(".so", dir=_BUILDS.name)[1]
    flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-fno-gnu-unique"]
    includes = [f"-I{Path(__file__).parent}", f"-I{SOURCES}"]
    command = [
        "g++",
        *flags,
        "-fno-strict-aliasing",
        "-nostdinc++",  # C++'s math.h takes a third of each build, and the kernels call only C's functions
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

    def tensor_map(self, matrix):
        return struct.pack("3q104x", matrix.data_ptr(), *matrix.shape)

    def _launch(self, kernel, grid):
        run = getattr(_build(self.complete(kernel.program)), f"run_{kernel.name}")
        run((ctypes.c_uint * 4)(*grid, kernel.threads), self._arguments)


class Listing(Launcher):
    """Lists the programs that it compiles and those that it launches, and runs none."""

    def __init__(self):
        super().__init__(SMALL_H100, torch.device("cpu"), torch.bfloat16, pdl=False)
        self.launched = set()

    def tensor_map(self, matrix):
        return b""

    def _compile(self, program):
        return b""

    def _load(self, binary):
        return None

    def _launch(self, kernel, grid):
        self.launched.add(kernel.program)
