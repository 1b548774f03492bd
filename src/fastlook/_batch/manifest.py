"""Reading a JSONL, CSV or Parquet list of images and prompts, however a spreadsheet or an editor saved it."""

import codecs
import csv
import itertools
import json
import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

from fastlook._batch import parquet
from fastlook._batch.lines import Cell, Part, parse_json
from fastlook._errors import FastlookWarning, InputError
from fastlook._media.encoded import is_url

MANIFEST_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")

_IMAGE_NAMES = (
    "image",
    "image_path",
    "image_url",
    "file_name",
    "filename",
    "file",
    "path",
    "images",
    "video",
)  # best first
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_LONGEST_CELL = 2**24

_Record = tuple[int, dict[str, Any]]  # a line number and its values by column name


@dataclass(frozen=True)
class Row:
    line: int
    parts: tuple[Part, ...]  # its images: each as written, and where it is
    contents: tuple[str | bytes, ...]  # of each: an absolute path, a URL or the bytes
    prompt: str | None
    columns: dict[str, Any]  # all the others


def read_manifest(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Yield the rows that are not empty, one at a time. A row that cannot be understood raises InputError."""
    path = Path(path)
    try:
        if parquet.is_parquet(path):
            typed = parquet.picture_columns(path)
            for line, values in enumerate(parquet.read_rows(path), 1):
                row = _row(line, values, path.absolute(), typed)
                yield replace(row, columns=parquet.without_bytes(row.columns))
            return
        with path.open(encoding=_encoding_of(path), newline="") as file:
            for line, values in _records(file):
                yield _row(line, values, path.absolute())
    except OSError as error:
        raise InputError(f"Cannot read the manifest {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"The manifest {path} is not text in a known encoding. Save it as UTF-8.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError("this is a workbook, not text. Save it as CSV.")
        if (encoding := json.detect_encoding(start)) != "utf-8":
            return encoding
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(2**16), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            message = f"{path} is not UTF-8, so it is read as Windows-1252. Save it as UTF-8 to be sure."
            warnings.warn(message, FastlookWarning, stacklevel=2)
            return "cp1252"
    return encoding


def _records(file: TextIO) -> Iterator[_Record]:
    head = list(itertools.islice(file, _HEADER_SEARCH_LINES))
    first = next((line.strip() for line in head if line.strip()), "")
    if not first:
        raise InputError("the manifest is empty.")
    is_json = first.startswith("{") or Path(file.name).suffix.lower() in (".jsonl", ".ndjson", ".json")
    return _json_records(itertools.chain(head, file)) if is_json else _table_records(head, file)


def _json_records(lines: Iterable[str]) -> Iterator[_Record]:
    remedy = 'Each line must be one object, as in {"image": "a.jpg"}.'
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):  # joined files have a BOM in the middle
            continue
        try:
            values = parse_json(line)
        except ValueError as error:
            raise InputError(f"line {number} is not JSON ({error}). {remedy}") from None
        if not isinstance(values, dict):
            raise InputError(f"line {number} is not a JSON object. {remedy}")
        if values:
            yield number, values


def _table_records(head: list[str], rest: Iterable[str]) -> Iterator[_Record]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    skipped, delimiter = _find_header(head)
    lines = itertools.chain(head[skipped:], rest)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        names = _column_names(header)
        number = skipped + reader.line_num + 1
        for cells in reader:
            cells = [cell.replace("\r\n", "\n").strip() for cell in cells]
            if any(cells[len(names) :]):
                raise InputError(
                    f"line {number} has more cells than the header. Quote text that holds {delimiter!r}."
                )
            if any(cells) and cells != header:  # joined files repeat the header
                padded = zip(names, header, itertools.chain(cells, itertools.repeat("")), strict=False)
                yield number, {name: cell for name, title, cell in padded if title or cell}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {number} is not valid CSV ({error}). Check its quotes.") from None


def _find_header(head: list[str]) -> tuple[int, str]:
    """The number of lines above the header, and its delimiter."""
    found: tuple[int, str] | None = None
    above: set[int] = set()
    for index, line in enumerate(head):
        if not line.strip(_DELIMITERS + " \r\n"):
            continue
        delimiter, known = _known_columns(line[:_LONGEST_CELL])
        # A title such as "File,export 2024" gives way to a header just below it.
        if found and not (len(known) > len(above) or known >= above):
            break
        if known:
            found, above = (index, delimiter), known
    if found is None:
        raise InputError("found no header row. Add one that names the columns, as in: image,prompt")
    return found


def _known_columns(line: str) -> tuple[str, set[int]]:
    """Where the line names an image or prompt column, under the delimiter that shows the most cells."""
    best: tuple[int, str, set[int]] = 0, ",", set()
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        known = {place for place, cell in enumerate(cells) if _plain(cell) in (*_IMAGE_NAMES, "prompt")}
        if known and len(cells) > best[0]:
            best = len(cells), delimiter, known
    return best[1:]


def _column_names(header: list[str]) -> list[str]:
    names: list[str] = []
    for place, title in enumerate(header, 1):
        name = title or f"column_{place}"
        if _plain(name) in ("image", "prompt") and _plain(name) in map(_plain, names):
            raise InputError(f"two columns are named {name!r}. Rename one.")
        while name in names:
            name += f"_{place}"
        names.append(name)
    return names


def _plain(name: str) -> str:
    return "_".join(name.replace("-", " ").split()).casefold()


def _row(line: int, values: dict[str, Any], manifest: Path, typed: Sequence[str] = ()) -> Row:
    """`typed` are the columns whose type says that they hold images."""
    column = _named(typed, _IMAGE_NAMES) or next(iter(typed), None) or _named(values, _IMAGE_NAMES)
    parts, contents = [], list[str | bytes]()
    for item, image in enumerate(_listed(values.pop(column)) if column else []):
        name, data = (image.get("path"), image.get("bytes")) if isinstance(image, dict) else (image, None)
        if isinstance(name, bytes):
            name, data = None, name
        if not isinstance(name, str | None) or not isinstance(data, bytes | None):
            raise InputError(f"line {line}: {column!r} must be a path, a URL or a list of them.")
        if data is not None:
            parts.append(
                Part(name or f"{manifest.name}#{line}", Cell(str(manifest), str(column), line, item))
            )
            contents.append(data)
        elif name := (name or "").strip():
            parts.append(Part(name, source := _locate(name, manifest.parent)))
            contents.append(source)
    prompt = values.pop(column) if (column := _named(values, ("prompt",))) else None
    if not isinstance(prompt, str | None):
        raise InputError(f"line {line}: {column!r} must be one string, not {type(prompt).__name__}.")
    return Row(line, tuple(parts), tuple(contents), (prompt or "").strip() or None, values)


def _named(columns: Iterable[str], wanted: tuple[str, ...]) -> str | None:
    names = {_plain(name): name for name in reversed(list(columns))}
    return next((names[each] for each in wanted if each in names), None)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith('["'):  # a list in a CSV cell
        with suppress(ValueError):
            return parse_json(value)
    return value if isinstance(value, list) else [value]


def _locate(image: str, folder: Path) -> str:
    """Paths start at the manifest's folder. One that is not there is tried as other systems write it."""
    if is_url(image):
        return image
    if image.lower().startswith("file://"):
        image = unquote(image[7:].removeprefix("localhost"), errors="surrogateescape")
    written = os.path.expanduser(image)  # noqa: PTH111  (pathlib raises on a name such as ~draft.jpg)
    slashed = written.replace("\\", "/")
    spellings = [written, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]
    spellings.append(slashed.replace("\xa0", " "))  # as copied from a web page
    places = (base / spelling for base in (folder, Path.cwd()) for spelling in spellings)
    return str(next(filter(os.path.lexists, places), folder / written))
