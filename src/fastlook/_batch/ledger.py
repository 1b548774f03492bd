"""Which tasks there are and which are done, in a temporary database so that memory stays flat."""

import hashlib
import os
import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fastlook._batch.lines import Line, Task, columns_of, encode_json, ending_of, make_line, source_exists
from fastlook._errors import FastlookError

_USUAL_FOLDER = "/var/tmp" if os.name == "posix" else "%TEMP%"  # SQLite's
# A task's `offset` is that of its line in the results, and null while it has none.
_SCHEMA = """
PRAGMA cache_size = -512;
PRAGMA journal_mode = OFF;
CREATE TABLE task (row, path, stem, source, image, page, prompt, columns, body, offset, ending);
CREATE INDEX in_order ON task (row, path, page);
CREATE INDEX by_stem ON task (stem, path, row);
CREATE INDEX by_source ON task (source, page, offset, prompt, columns, row);
CREATE INDEX by_image ON task (image, page, offset, prompt, columns, row);
CREATE INDEX by_name ON task (image, source);
CREATE TABLE unmatched (known_by, file, page, prompt, offset, ending);
"""


@contextmanager
def open_ledger(tasks: Iterable[Task], results_folder: Path) -> Iterator["Ledger"]:
    try:
        with closing(sqlite3.connect("")) as database:  # an unnamed file, which not even a kill leaves behind
            yield Ledger(database, tasks, results_folder)
    except sqlite3.OperationalError as error:
        folder = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or _USUAL_FOLDER
        raise FastlookError(
            f"Cannot keep the list of inputs in the temporary folder {folder} ({error}). "
            "Make room there, or set TMPDIR to another folder, and run the command again."
        ) from error


class Ledger:
    def __init__(self, database: sqlite3.Connection, tasks: Iterable[Task], results_folder: Path) -> None:
        self._folder = results_folder
        self.known_by_name = 0  # answers that were given to a file at another path than their own
        self._db = database
        self._db.executescript(_SCHEMA)
        self._db.executemany("INSERT INTO task VALUES (?,?,?,?,?,?,?,?,?,NULL,NULL)", map(self._entry, tasks))

    def tick_off(self, results: Iterable[tuple[int, Line]]) -> int:
        """Gives each line to at most one task, and returns the number of lines that no task takes.

        Rows with one image and prompt are told apart by their other columns. A line whose columns have
        since been edited takes whichever such row is left.
        """
        for offset, line in results:
            # The name serves where the path cannot: a URL, a missing file, or results that were moved.
            by_source = source_exists(line, self._folder)
            source, image, page, prompt, columns = _keys(line)
            known_by, file = ("source", source) if by_source else ("image", image)
            entry = (known_by, file, page, prompt, offset, ending_of(line))
            if not by_source and "error" not in line:
                self.known_by_name += self._has_another("image", image, "source", source)
            if not self._claim(*entry, columns=columns):
                self._db.execute("INSERT INTO unmatched VALUES (?,?,?,?,?,?)", entry)
        for rowid, *entry_left in self._db.execute("SELECT rowid, * FROM unmatched"):
            if self._claim(*entry_left):
                self._db.execute("DELETE FROM unmatched WHERE rowid = ?", (rowid,))
        return self._number("SELECT count(*) FROM unmatched")

    def is_of_another_input(self, line: Line) -> bool:
        """Whether the line's file exists, and no task reads it."""
        query = "SELECT EXISTS (SELECT 1 FROM task WHERE source = ?)"
        return source_exists(line, self._folder) and not self._number(query, _keys(line)[0])

    def task_with_changed_prompt(self) -> Task | None:
        """A waiting task whose page has a line for a prompt that the input no longer asks of it."""
        for known_by in ("source", "image"):
            found = self._db.execute(
                "SELECT body FROM unmatched u CROSS JOIN task t "
                f"ON t.{known_by} = u.file AND t.page = u.page "
                "WHERE known_by = ? AND t.offset IS NULL AND t.prompt != u.prompt LIMIT 1",
                (known_by,),
            ).fetchone()
            if found:
                return pickle.loads(found[0])
        return None

    @property
    def total(self) -> int:
        return self._number("SELECT count(*) FROM task")

    def endings(self) -> Counter[str]:
        query = "SELECT ending, count(*) FROM task WHERE offset IS NOT NULL GROUP BY ending"
        return Counter(dict(self._db.execute(query)))

    def waiting(self) -> Iterator[Task]:
        """In the order of a manifest's rows, or else of paths."""
        query = "SELECT body FROM task INDEXED BY in_order WHERE offset IS NULL ORDER BY row, path, page"
        return (pickle.loads(body) for (body,) in self._db.execute(query))

    def done(self) -> Iterator[tuple[Task, int]]:
        """Each task that has a line from an earlier run, with its offset. In the order of `waiting`."""
        query = "SELECT body, offset FROM task INDEXED BY in_order WHERE offset >= 0 ORDER BY row, path, page"
        return ((pickle.loads(body), offset) for body, offset in self._db.execute(query))

    def shares_stem(self, task: Task) -> bool:
        """Whether another file of the input differs from this one in its suffix alone."""
        stem, path = _stem_and_path(task)
        return self._has_another("stem", stem, "path", path)

    def is_first_row(self, task: Task) -> bool:
        query = "SELECT min(row) FROM task WHERE stem = ? AND path = ?"
        return task.row == self._number(query, *_stem_and_path(task))

    def _entry(self, task: Task) -> tuple[Any, ...]:
        stem, path = _stem_and_path(task)
        return task.row, path, stem, *_keys(make_line(task, {}, {}, self._folder)), pickle.dumps(task)

    def _claim(
        self,
        known_by: str,
        file: bytes,
        page: int,
        prompt: bytes,
        offset: int,
        ending: str,
        columns: bytes | None = None,
    ) -> bool:
        same = f"{known_by} = ? AND page = ? AND offset IS NULL AND prompt = ?"
        if columns:
            same += " AND columns = ?"
        first = f"SELECT rowid FROM task WHERE {same} LIMIT 1"
        query = f"UPDATE task SET offset = ?, ending = ? WHERE rowid = ({first})"
        values = (offset, ending, file, page, prompt, *([columns] if columns else []))
        return self._db.execute(query, values).rowcount > 0

    def _has_another(self, same: str, shared: bytes, other: str, value: bytes) -> bool:
        """Two ranges, since `!=` would walk through every row that is equal."""
        query = f"SELECT EXISTS (SELECT 1 FROM task WHERE {same} = ? AND {other} {{}} ?)"
        return any(self._number(query.format(side), shared, value) for side in "<>")

    def _number(self, query: str, *values: Any) -> int:
        return self._db.execute(query, values).fetchone()[0]


def _keys(line: Line) -> tuple[bytes, bytes, int, bytes, bytes]:
    source, image = _digest(line["fastlook"]["source"]), _digest(line["image"])
    asked = [line.get("prompt"), line["fastlook"].get("parts")]
    return source, image, line["page"], _digest(asked), _digest(columns_of(line))


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(encode_json(value, sort_keys=True), digest_size=16).digest()


def _stem_and_path(task: Task) -> tuple[bytes, bytes]:
    path = Path(task.source)
    return _digest(str(path.parent / path.stem)), str(path).encode(errors="surrogatepass")
