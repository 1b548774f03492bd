"""Parquet files as manifests, with pictures in `{bytes, path}` columns as Hugging Face writes them."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastlook._batch.lines import Cell, parse_json
from fastlook._errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

_ROWS_AT_ONCE = 16


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(4) == b"PAR1"


def picture_columns(path: Path) -> list[str]:
    """Those of the type that Hugging Face gives an image, or a list of them."""
    with _opened(path) as file:
        return [field.name for field in file.schema_arrow if _holds_pictures(field.type)]


def read_rows(path: Path, first: int = 1, column: str | None = None) -> Generator[dict[str, Any], None, None]:
    """Holds a few rows at a time, however large the row groups are. `first` counts from 1."""
    with _opened(path) as file:
        skipped = first - 1
        for group in range(file.num_row_groups):
            if skipped >= (rows := file.metadata.row_group(group).num_rows):
                skipped -= rows
                continue
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group], [column] if column else None):
                yield from batch.slice(min(skipped, len(batch))).to_pylist()
                skipped = max(skipped - len(batch), 0)


def without_bytes(value: Any) -> Any:
    """As JSON data. Bytes become null, and dates and the like become text."""
    return parse_json(json.dumps(value, default=lambda each: None if isinstance(each, bytes) else str(each)))


class CellReader:
    """Reads on from where it stands, so cells are cheap in the order of their rows. For one thread."""

    def __init__(self) -> None:
        self._column, self._number = ("", ""), 0
        self._rows: Iterator[dict[str, Any]] = iter(())
        self._row: dict[str, Any] = {}

    def read(self, cell: Cell) -> bytes:
        if (cell.file, cell.column) != self._column or cell.row < self._number:
            self._column, self._number = (cell.file, cell.column), cell.row - 1
            self._rows = read_rows(Path(cell.file), cell.row, cell.column)
        try:
            while self._number < cell.row:
                self._row, self._number = next(self._rows), self._number + 1
            value = self._row[cell.column]
            picture = value[cell.item] if isinstance(value, list) else value
            return picture["bytes"] if isinstance(picture, dict) else picture
        except (InputError, LookupError, StopIteration) as error:
            self._column = ("", "")
            raise InputError(
                f"Row {cell.row} of {cell.file} can no longer be read: {error}", "images"
            ) from error


def _holds_pictures(kind: "pa.DataType") -> bool:
    kind = getattr(kind, "value_type", kind)
    return {field.name for field in getattr(kind, "fields", ())} == {"bytes", "path"}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as raw, ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"this is a cut-short or damaged Parquet file ({error}). Copy it again.") from None
