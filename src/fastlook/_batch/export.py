"""A results file as a table."""

import codecs
import csv
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from fastlook._batch.lines import Line, encode_json
from fastlook._batch.results import ResultsFile
from fastlook._batch.whole_files import replacing
from fastlook._errors import InputError

_ROWS_A_GROUP = 4096
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def export_results(results: Path, table: Path) -> int:
    """Reads the results twice, first for the columns, so that memory stays flat. Returns the rows."""
    write = {".parquet": _write_parquet, ".csv": _write_csv}.get(table.suffix.lower())
    if write is None:
        raise InputError(f"{table} must end in .parquet or .csv.")
    if not results.is_file():
        raise InputError(f"{results} is not a file. Name the --output of a fastlook batch.")
    if table.exists() and table.samefile(results):
        raise InputError(f"{table} holds the results themselves. Export to another name.")
    kinds, count = defaultdict[str, set[type]](set), 0
    for line in _lines(results):
        count += 1
        for name, value in line.items():
            is_huge = isinstance(value, int) and abs(value) >= 2**63
            kinds[name] |= set() if value is None else {str if is_huge else type(value)}
    columns = {name: _column_type(name, found) for name, found in kinds.items()}
    rows = (
        {name: _cell(line.get(name), kind) for name, kind in columns.items()}
        for line in islice(_lines(results), count)  # a job may be adding more
    )
    with replacing(table, table.with_name(f".fastlook-{os.getpid()}.part")) as file:
        write(file, columns, rows)
    return count


def _lines(results: Path) -> Iterator[Line]:
    for _, line in ResultsFile(results).read():
        del line["fastlook"]
        yield line


def _column_type(name: str, found: set[type]) -> type:
    """`object` stands for JSON text."""
    if name == "json":
        return object
    if found == {int, float}:
        return float
    return found.pop() if found in ({bool}, {int}, {float}) else str


def _cell(value: Any, kind: type) -> Any:
    if value is None or (kind is not object and isinstance(value, kind)):
        return value
    return float(value) if kind is float else encode_json(value).decode()


def _write_parquet(file: BinaryIO, columns: dict[str, type], rows: Iterator[Line]) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    types: dict[type, Any] = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
    schema = pa.schema([(name, types.get(kind, pa.string())) for name, kind in columns.items()])
    with ParquetWriter(file, schema) as writer:
        while group := list(islice(rows, _ROWS_A_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def _write_csv(file: BinaryIO, columns: dict[str, type], rows: Iterator[Line]) -> None:
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file))  # without the mark, Excel assumes Windows-1252
    writer.writerow(map(_inert, columns))
    writer.writerows(map(_inert, row.values()) for row in rows)


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
