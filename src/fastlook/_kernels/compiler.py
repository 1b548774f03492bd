"""Compiles the CUDA sources with NVRTC, which ships with PyTorch, and keeps the results on disk."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fastlook._errors import LoadError
from fastlook._kernels.disk_cache import kept

SOURCES = Path(__file__).parent / "cuda"


class Program(NamedTuple):
    """A source file with its constants fixed. They follow from the model, never from a request."""

    file: str
    constants: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, file: str, **constants: int) -> "Program":
        return cls(file, tuple((name, int(value)) for name, value in constants.items()))

    def extended(self, **constants: int) -> "Program":
        return Program(self.file, self.constants + Program.of(self.file, **constants).constants)

    @property
    def defines(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.constants]


@cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}


def checked(result: tuple[Any, ...]) -> Any:
    """Unwraps the (status, value) that cuda-bindings returns."""
    if result[0]:
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[1] if len(result) > 1 else None


def compile_program(program: Program, architecture: int) -> bytes:
    """For a card that is newer than NVRTC this is PTX, which the driver finishes when it loads it."""
    from cuda.bindings import nvrtc

    known = checked(nvrtc.nvrtcGetSupportedArchs())
    if architecture in known:
        target = f"sm_{architecture}{'a' * (architecture == 90)}"
        size_of, read = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
    else:
        target = f"compute_{max(each for each in known if each < architecture and each % 10 == 0)}"
        size_of, read = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    headers = {name.encode(): text for name, text in _sources().items() if name.endswith(".cuh")}
    source, name = _sources()[program.file], program.file.encode()
    unit = checked(nvrtc.nvrtcCreateProgram(source, name, len(headers), [*headers.values()], [*headers]))
    try:
        options = [f"-arch={target}", "-std=c++20", "-default-device", *program.defines]
        if nvrtc.nvrtcCompileProgram(unit, len(options), [option.encode() for option in options])[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(unit)))
            nvrtc.nvrtcGetProgramLog(unit, log)
            raise LoadError(f"{program.file} does not compile with {options}:\n{log[:-1].decode()}")
        binary = bytearray(checked(size_of(unit)))
        checked(read(unit, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


@cache
def _sources_digest() -> bytes:
    return hashlib.sha256(b"".join(_sources().values())).digest()


def cached_binary(program: Program, architecture: int, toolkit: str) -> bytes:
    identity = repr((program, architecture, toolkit)).encode() + _sources_digest()
    return kept(Path(program.file).stem, identity, lambda: compile_program(program, architecture))
