"""The results file: one writer at a time, whole lines only, and nothing lost to a kill."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Self

from filelock import FileLock, Timeout

from fastlook._batch.lines import FORMAT, LINE_START, Line, encode_json, format_of, parse_json
from fastlook._errors import InputError, writing

_SYNC_SECONDS = 5
_RESUME = " for it, then run the command again to resume"


class ResultsFile:
    """Changes nothing on disk until `start_writing`."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"--output must be a plain file, which {path} is not.", "output")
        self.name = str(path)
        self._path = path.resolve()
        self.folder = self._path.parent
        self._cleanup = ExitStack()
        self._file: BinaryIO | None = None
        self._whole_bytes = 0  # what comes after is a line that a kill cut short
        self._synced_at = time.monotonic()

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._cleanup.enter_context(FileLock(self._beside("lock"), timeout=0))
        except Timeout:
            raise InputError(
                f"Another run is writing {self.name}. Wait for it, or choose another --output.", "output"
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write {self.name}: {error.strerror}.", "output") from None
        return self

    def __exit__(self, *_: object) -> None:
        with writing(self.name, _RESUME), self._cleanup:
            if self._file:
                os.fsync(self._file.fileno())

    def read(self) -> Iterator[tuple[int, Line]]:
        """Each whole line, after its offset."""
        self._whole_bytes = 0
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                if raw.strip():
                    if (line := self._parse(raw, number)) is None:
                        return
                    yield self._whole_bytes, line
                self._whole_bytes += len(raw)

    def read_at(self, offset: int) -> Line:
        with self._path.open("rb") as file:
            file.seek(offset)
            return parse_json(file.readline())

    def start_writing(self, without: Callable[[Line], bool] | None) -> None:
        """Call this once `read` is exhausted. `without` tells which lines to remove first."""
        with writing(self.name, _RESUME):
            if without:
                self._rewrite(without)
            self._file = file = self._cleanup.enter_context(self._path.open("a+b"))
            if file.seek(0, os.SEEK_END) > self._whole_bytes:
                file.truncate(self._whole_bytes)
            if self._whole_bytes:
                file.seek(self._whole_bytes - 1)
                if file.read(1) != b"\n":
                    file.write(b"\n")
                    file.flush()

    def append(self, line: Line) -> None:
        assert self._file
        with writing(self.name, _RESUME):
            self._file.write(encode_json(line) + b"\n")
            self._file.flush()
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()

    def _parse(self, raw: bytes, number: int) -> Line | None:
        """None for a torn last line."""
        try:
            value = parse_json(raw)
        except ValueError:
            start = raw.rstrip(b"\0")[: len(LINE_START)]  # a power cut leaves zeros
            if not raw.endswith(b"\n") and LINE_START.startswith(start):
                return None
            value = None
        if (version := format_of(value)) is None:
            raise InputError(
                f"Line {number} of {self.name} is not a result of fastlook batch. "
                "Remove that line, or choose another --output.",
                "output",
            )
        if version > FORMAT:
            raise InputError(
                f"{self.name} has format {version}, and this release reads up to {FORMAT}. Upgrade fastlook.",
                "output",
            )
        return value

    def _rewrite(self, without: Callable[[Line], bool]) -> None:
        draft = self._beside("part")
        try:
            with draft.open("wb") as file:
                file.writelines(encode_json(line) + b"\n" for _, line in self.read() if not without(line))
                file.flush()
                os.fsync(file.fileno())
                self._whole_bytes = file.tell()
            shutil.copymode(self._path, draft)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _beside(self, ending: str) -> Path:
        return self._path.with_name(f".{self._path.name}.{ending}")
