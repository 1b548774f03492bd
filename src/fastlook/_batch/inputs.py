"""From a folder, a glob, a manifest or one file to tasks."""

import glob
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fastlook._batch.lines import Cell, Part, Task
from fastlook._batch.manifest import MANIFEST_SUFFIXES, read_manifest
from fastlook._errors import FastlookWarning, InputError
from fastlook._limits import Limits
from fastlook._media.encoded import Encoded, is_url
from fastlook._media.formats import format_of
from fastlook._media.reader import count_pages
from fastlook._media.video.reader import names_a_clip

_PAGED_SUFFIXES = (".pdf", ".tif", ".tiff")
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".avif", ".heic", ".heif", ".hif", *_PAGED_SUFFIXES),
)
_COMPANION_SUFFIXES = (*MANIFEST_SUFFIXES, ".lock")  # expected among images, so passed over in silence


def find_tasks(
    where: str, limits: Limits | None, per_document: bool = False, videos: bool = False
) -> Iterator[Task]:
    """Holds no list of files, so they come in no particular order."""
    where = os.path.expanduser(where)  # noqa: PTH111  (keeps the path as it was spelled)
    if manifests := _manifests(where):
        listed = _rows(manifests)
    else:
        listed = ((task, (task.source,)) for task in _files(where, videos))
    for task, contents in listed:
        yield from _by_page(task, contents, limits, per_document)


def find_documents(inputs: list[str], limits: Limits | None) -> Iterator[Task]:
    """Reads no manifests. A file that several of the inputs hold comes once."""
    seen = set()
    for where in inputs:
        for task in _files(where):
            task = replace(task, source=os.path.normpath(task.source))
            if task.source not in seen:
                seen.add(task.source)
                yield from _by_page(task, (task.source,), limits, per_document=False)


def _by_page(
    task: Task, contents: Sequence[str | bytes], limits: Limits | None, per_document: bool
) -> Iterable[Task]:
    if task.error:
        return [task]
    try:
        counts = [count_pages(each, limits) if _may_have_pages(each) else 1 for each in contents]
    except InputError as error:
        return [replace(task, error=str(error))]
    is_whole = per_document or len(contents) > 1
    if is_whole or task.parts:
        parts = task.parts or (Part(task.image, task.source),)
        counted = tuple(part._replace(pages=count) for part, count in zip(parts, counts, strict=True))
        task = replace(task, parts=counted, is_whole=is_whole)
    return [task] if is_whole else (replace(task, page=n, pages=counts[0]) for n in range(1, counts[0] + 1))


def _manifests(where: str) -> list[Path]:
    path = Path(where)
    if path.is_file():
        return [path] if path.suffix.lower() in MANIFEST_SUFFIXES or not _is_image(path, videos=True) else []
    is_sharded = path.suffix.lower() == ".parquet" and not path.exists()
    return sorted(map(Path, glob.iglob(where, recursive=True))) if is_sharded else []  # noqa: PTH207


def _files(where: str, videos: bool = False) -> Iterable[Task]:
    path = Path(where)
    if where and path.is_dir():
        return _images_among(_walk(path, frozenset()), videos)
    if path.is_file():
        return [_task(path)]
    if glob.escape(where) == where:
        raise InputError(f"{where!r} is not a folder, a file or a glob.")
    names = glob.iglob(where, recursive=True)  # noqa: PTH207  (pathlib refuses absolute patterns)
    matches = (_task(Path(name)) for name in names if not Path(name).is_dir())
    names_a_suffix = path.suffix[1:].isalnum() and path.suffix.lower() not in _COMPANION_SUFFIXES
    return matches if names_a_suffix else _images_among(matches, videos)


def _task(path: Path, error: str | None = None) -> Task:
    return Task(str(path), str(path.absolute()), error=error)


def _rows(manifests: list[Path]) -> Iterator[tuple[Task, Sequence[str | bytes]]]:
    """Rows are numbered on through the shards of a data set."""
    number = 0
    for manifest in manifests:
        before = number
        for row in read_manifest(manifest):
            number = before + row.line
            task = Task("", "", row=number, prompt=row.prompt, columns=row.columns)
            if not row.parts:
                yield replace(task, error=f"Line {row.line} of {manifest.name} names no image."), ()
                continue
            if len(row.parts) > 1:
                task = replace(task, columns={"images": [part.name for part in row.parts]} | row.columns)
            name, source, _ = row.parts[0]
            source = source.file if isinstance(source, Cell) else source
            yield replace(task, image=name, source=source, parts=row.parts), row.contents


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


def _images_among(files: Iterable[Task], videos: bool) -> Iterator[Task]:
    others, example = 0, ""
    for task in files:
        path = Path(task.source)
        if task.error or _is_image(path, videos):
            yield task
        elif path.suffix.lower() not in _COMPANION_SUFFIXES:
            others, example = others + 1, task.image
    if others:
        warnings.warn(
            f"Files left out as not images: {others}, such as {example}.", FastlookWarning, stacklevel=2
        )


def _is_image(path: Path, videos: bool) -> bool:
    """The name decides where it can: a damaged image needs its error line, and raw photos look like TIFF."""
    if path.suffix.lower() in _IMAGE_SUFFIXES or (videos and names_a_clip(path.name)):
        return path.is_file() or not path.exists()  # reading a pipe would never end
    return not path.suffix[1:2].isalpha() and _format_of(path) is not None


def _may_have_pages(source: str | bytes) -> bool:
    if isinstance(source, str) and is_url(source):  # counting costs a download
        return source.partition("?")[0].lower().endswith(_PAGED_SUFFIXES)
    return _format_of(Path(source) if isinstance(source, str) else source) in ("PDF", "TIFF")


def _format_of(source: Path | bytes) -> str | None:
    try:
        if isinstance(source, Path):
            if not source.is_file():
                return None
            with source.open("rb") as file:
                source = file.read(2048)
        return format_of(Encoded(source[:2048], ""))
    except (OSError, InputError):
        return None
