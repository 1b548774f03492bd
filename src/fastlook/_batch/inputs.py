"""From a folder, a glob, a manifest or one file to tasks."""

import glob
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from fastlook._batch.lines import Task
from fastlook._batch.manifest import MANIFEST_SUFFIXES, read_manifest
from fastlook._errors import FastlookWarning, InputError
from fastlook._limits import Limits
from fastlook._media.encoded import Encoded, is_url
from fastlook._media.formats import format_of
from fastlook._media.reader import count_pages

_PAGED_SUFFIXES = (".pdf", ".tif", ".tiff")
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".avif", ".heic", ".heif", ".hif", *_PAGED_SUFFIXES),
)
_COMPANION_SUFFIXES = (*MANIFEST_SUFFIXES, ".lock")  # expected among images, so passed over in silence


def find_tasks(where: str, limits: Limits | None) -> Iterator[Task]:
    """Holds no list of files, so they come in no particular order."""
    for task in _files(os.path.expanduser(where)):  # noqa: PTH111  (keeps the path as it was spelled)
        try:
            pages = count_pages(task.source, limits) if _may_have_pages(task) else 1
        except InputError as error:
            yield replace(task, error=str(error))
        else:
            yield from (replace(task, page=page, pages=pages) for page in range(1, pages + 1))


def _files(where: str) -> Iterable[Task]:
    path = Path(where)
    if where and path.is_dir():
        return _images_among(_walk(path, frozenset()))
    if path.is_file():
        is_manifest = path.suffix.lower() in MANIFEST_SUFFIXES or not _is_image(path)
        return _rows(path) if is_manifest else [_task(path)]
    if glob.escape(where) == where:
        raise InputError(f"{where!r} is not a folder, a file or a glob.")
    names = glob.iglob(where, recursive=True)  # noqa: PTH207  (pathlib refuses absolute patterns)
    matches = (_task(Path(name)) for name in names if not Path(name).is_dir())
    names_a_suffix = path.suffix[1:].isalnum() and path.suffix.lower() not in _COMPANION_SUFFIXES
    return matches if names_a_suffix else _images_among(matches)


def _task(path: Path, error: str | None = None) -> Task:
    return Task(str(path), str(path.absolute()), error=error)


def _rows(manifest: Path) -> Iterator[Task]:
    for row in read_manifest(manifest):
        error = None if row.image else f"Line {row.line} of {manifest.name} names no image."
        yield Task(
            row.image or "",
            row.source or "",
            row=row.line,
            prompt=row.prompt,
            columns=row.columns,
            error=error,
        )


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Task]:
    """Follows links to folders, but not round a loop. Hidden files and folders are left out."""
    if (real := folder.resolve()) in ancestors:
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                if (path := folder / entry.name).is_dir():
                    yield from _walk(path, ancestors | {real})
                else:
                    yield _task(path)
    except OSError as error:
        yield _task(folder, f"The folder {str(folder)!r} cannot be read: {error.strerror}.")


def _images_among(files: Iterable[Task]) -> Iterator[Task]:
    others, example = 0, ""
    for task in files:
        path = Path(task.source)
        if task.error or _is_image(path):
            yield task
        elif path.suffix.lower() not in _COMPANION_SUFFIXES:
            others, example = others + 1, task.image
    if others:
        warnings.warn(
            f"Files left out as not images: {others}, such as {example}.", FastlookWarning, stacklevel=2
        )


def _is_image(path: Path) -> bool:
    """The name decides where it can: a damaged image needs its error line, and raw photos look like TIFF."""
    if path.suffix.lower() in _IMAGE_SUFFIXES:
        return path.is_file() or not path.exists()  # reading a pipe would never end
    return not path.suffix[1:2].isalpha() and _format_of(path) is not None


def _may_have_pages(task: Task) -> bool:
    if task.error:
        return False
    if is_url(task.source):  # counting costs a download
        return task.source.partition("?")[0].lower().endswith(_PAGED_SUFFIXES)
    return _format_of(Path(task.source)) in ("PDF", "TIFF")


def _format_of(path: Path) -> str | None:
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return format_of(Encoded(file.read(2048), ""))
    except (OSError, InputError):
        return None
