"""The .txt files that training tools look for beside images."""

import errno
import os
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fastlook._batch.ledger import Ledger
from fastlook._batch.lines import Line, Task
from fastlook._errors import FastlookWarning
from fastlook._media.encoded import is_url


class Captions:
    def __init__(self, ledger: Ledger, results: Path, *, overwrite: bool) -> None:
        self.failed = 0
        self._ledger = ledger
        self._results = results
        self._overwrite = overwrite
        self._warned: set[str] = set()

    def write(self, task: Task, line: Line) -> None:
        if "error" in line or (path := self._path_for(task)) is None:
            return
        content = line["text"].strip().encode(errors="replace")
        # Half a caption, left by a kill, would be kept by the next run as if it were the user's.
        draft = path.with_name(f".fastlook-{os.getpid()}.part")
        try:
            if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
                return
            if path.exists() and path.samefile(self._results):
                raise FileExistsError(errno.EEXIST, "it holds the results")
            if os.path.lexists(path) and not self._overwrite:
                self._warn("kept", f"{path} exists, so it is kept. --overwrite-captions replaces captions.")
                return
            draft.write_bytes(content)
            draft.replace(path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            self.failed += 1
            self._warn("failed", f"Cannot write {path}: {error.strerror}.")

    def _path_for(self, task: Task) -> Path | None:
        image = Path(task.source)
        if is_url(task.source):
            self._warn("url", "An image at a URL gets no caption file.")
            return None
        if task.is_embedded:
            self._warn("embedded", "An image inside a Parquet file gets no caption file.")
            return None
        if not self._ledger.is_first_row(task):
            self._warn("repeat", f"{task.image} is on several rows, and the first gives its caption.")
            return None
        if task.pages > 1:
            return image.with_name(f"{image.name}.page{task.page}.txt")
        shorter = replace(task, source=str(image.with_suffix("")))  # a.jpg, whose caption may be a.jpg.txt
        if self._ledger.shares_stem(task) or (
            Path(shorter.source).is_file() and self._ledger.shares_stem(shorter)
        ):
            name = f"{image.name}.txt"
            self._warn(
                "stem", f"{task.image} would share {image.stem}.txt with another image, and gets {name}."
            )
            return image.with_name(name)
        return image.with_suffix(".txt")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"{message} Others like it are not listed.", FastlookWarning, stacklevel=2)
