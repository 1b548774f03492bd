"""Compiles the CUDA sources with NVRTC, which ships with PyTorch, and keeps the results on disk."""

import hashlib
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fastlook._errors import FastlookWarning, LoadError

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


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastlook"
    return Path(os.environ.get("FASTLOOK_CACHE") or default) / "kernels"


@cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}


def checked(result: tuple[Any, ...]) -> Any:
    """Unwraps the (status, value) that cuda-bindings returns."""
    if result[0]:
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[1] if len(result) > 1 else None


def compile_program(program: Program, architecture: int) -> bytes:
    from cuda.bindings import nvrtc

    headers = {name.encode(): text for name, text in _sources().items() if name.endswith(".cuh")}
    source, name = _sources()[program.file], program.file.encode()
    unit = checked(nvrtc.nvrtcCreateProgram(source, name, len(headers), [*headers.values()], [*headers]))
    try:
        options = [
            f"-arch=sm_{architecture}{'a' * (architecture == 90)}",
            "-std=c++20",
            "-default-device",
            *program.defines,
        ]
        if nvrtc.nvrtcCompileProgram(unit, len(options), [option.encode() for option in options])[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(unit)))
            nvrtc.nvrtcGetProgramLog(unit, log)
            raise LoadError(f"{program.file} does not compile with {options}:\n{log[:-1].decode()}")
        binary = bytearray(checked(nvrtc.nvrtcGetCUBINSize(unit)))
        checked(nvrtc.nvrtcGetCUBIN(unit, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def cached_binary(program: Program, architecture: int, toolkit: str) -> bytes:
    """A file starts with its own digest, so a damaged one is compiled again and never reaches the driver."""
    key = hashlib.sha256(repr((program, architecture, toolkit)).encode() + b"".join(_sources().values()))
    path = cache_folder() / f"{Path(program.file).stem}-{key.hexdigest()[:32]}.bin"
    try:
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    except OSError:
        pass
    binary = compile_program(program, architecture)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        Path(file.name).replace(path)
    except OSError as error:
        remedy = "Set FASTLOOK_CACHE to a folder that can be written."
        message = (
            f"Kernels cannot be kept in {path.parent} ({error.strerror}), so every start compiles. {remedy}"
        )
        warnings.warn(message, FastlookWarning, stacklevel=1)
    return binary
