"""Compiled kernels, kept between runs."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path

from fastlook._errors import FastlookWarning

compiled: list[str] = []  # the names of those that this process has had to compile


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastlook"
    return Path(os.environ.get("FASTLOOK_CACHE") or default) / "kernels"


def kept(name: str, identity: bytes, compile_binary: Callable[[], bytes]) -> bytes:
    """A file starts with its own digest, so a damaged one is compiled again and never run."""
    path = _cache_folder() / f"{name}-{hashlib.sha256(identity).hexdigest()[:32]}.bin"
    try:
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    except OSError:
        pass
    binary = compile_binary()
    compiled.append(name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        Path(file.name).replace(path)
    except OSError as error:
        _warn_once(path.parent, error.strerror)
    return binary


@cache
def _warn_once(folder: Path, reason: str | None) -> None:
    remedy = "Set FASTLOOK_CACHE to a folder that can be written."
    message = f"Kernels cannot be kept in {folder} ({reason}), so every start compiles. {remedy}"
    warnings.warn(message, FastlookWarning, stacklevel=1)
