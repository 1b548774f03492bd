"""Writes a file so that a kill leaves either the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastlook._errors import writing


@contextmanager
def replacing(path: Path, draft: Path) -> Iterator[BinaryIO]:
    """`draft` is beside `path`. With a name that the next run uses again, nothing stays behind."""
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
