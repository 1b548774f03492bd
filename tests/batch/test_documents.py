"""Whole documents, rows of several images, Parquet, unfinished answers and tables."""

import csv
import datetime
import gc
import io
import json
import multiprocessing
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastlook
from fastlook._batch.job import Job, run_job
from fastlook._batch.lines import Cell
from fastlook._batch.pages import PageProcesses, PageReader
from fastlook._batch.parquet import CellReader
from tests.batch.jobs import PATTERN, batch, column, keep_lines, lines, make_images
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import picture, run


def encoded(*numbers, kind="PNG"):
    file = io.BytesIO()
    picture(numbers[0]).save(file, kind, save_all=True, append_images=list(map(picture, numbers[1:])))
    return file.getvalue()


@pytest.fixture(scope="module")
def about():
    with fastlook.load(tiny_checkpoint("llava"), dtype="float32") as model:
        yield (
            lambda *numbers, **options: (
                model.generate("Look.", list(map(picture, numbers)), **options or {"regex": PATTERN}).text
            )
        )


def test_per_document_asks_once_about_all_pages_with_a_schema(about):
    make_images("a.png")
    Path("in/b.tif").write_bytes(encoded(1, 2, 3, kind="TIFF"))
    schema = {"type": "string", "pattern": "^[a-z]{10}$"}
    flags = ("--per-document", "--json-schema", json.dumps(schema))
    assert batch("in", *flags, pattern=None).status == 0
    assert column("json") == [json.loads(about(*pages, json_schema=schema)) for pages in [(0,), (1, 2, 3)]]
    assert "--per-document was True" in batch("in", *flags[1:], pattern=None).err


def test_a_row_may_list_several_images(about):
    make_images("a.png", "b.png", "c.png")
    Path("in/list.csv").write_text('images\n"[""a.png"", ""b.png""]"\n"[""a.png"", ""c.png""]"\na.png\n')
    assert batch("in/list.csv").status == 0
    assert column("text") == [about(0, 1), about(0, 2), about(0)]
    assert column("images") == [["a.png", "b.png"], ["a.png", "c.png"], None]
    keep_lines(1)
    assert batch("in/list.csv").status == 0
    assert column("text") == [about(0, 2), about(0, 1), about(0)]
    Path("in/list.csv").write_text('images\n"[""a.png"", ""a.png""]"\n')
    assert "list of images for a.png has changed" in batch("in/list.csv").err


def test_parquet_shards_are_read_and_their_bytes_stay_out_of_the_results(about):
    make_images("a.png")
    images = [(encoded(1), "x.png"), (encoded(2), "x.png"), (None, "in/a.png"), (b"junk", None), (None, None)]
    rows = [{"scan": {"bytes": data, "path": path}} for data, path in images]
    rows[0] |= {"mask": {"bytes": b"SECRET", "path": "m.png"}, "day": datetime.date(2024, 5, 6)}
    pq.write_table(pa.Table.from_pylist(rows), "0.parquet", row_group_size=2)
    pq.write_table(
        pa.table({"images": [[encoded(3), encoded(4)], [encoded(5, 6, kind="TIFF")]]}), "1.parquet"
    )
    assert batch("*.parquet").status == 3
    whole = lines()
    assert column("text") == [about(1), about(2), about(0), None, None, about(3, 4), about(5), about(6)]
    assert column("image")[:4] == ["x.png", "x.png", "in/a.png", "0.parquet#4"]
    assert (whole[0]["mask"], whole[0]["day"]) == ({"bytes": None, "path": "m.png"}, "2024-05-06")
    keep_lines(1, 7)
    batch("*.parquet")
    assert lines() == [whole[at] for at in (1, 7, 0, 2, 3, 4, 5, 6)]
    Path("0.parquet").write_bytes(Path("0.parquet").read_bytes()[:-9])
    assert "0.parquet: this is a cut-short or damaged Parquet file" in batch("0.parquet").err


def test_cells_can_be_read_in_any_order():
    pq.write_table(pa.table({"image": [b"%d" % n for n in range(1, 101)]}), "a.parquet", row_group_size=40)
    reader, rows = CellReader(), [18, 18, 19, 41, 100, 1, 57, 40]
    assert [int(reader.read(Cell("a.parquet", "image", row, 0))) for row in rows] == rows


def test_unfinished_answers_are_counted_and_rerun_with_other_settings():
    make_images("a.png", "b.png", "c.png")
    assert "cut off: 3. Looping: 0" in batch("in", "--max-tokens", 2).err
    first, *rest = lines()
    finished = first | {"finish_reason": "stop"}
    Path("out.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [finished, *rest]))
    assert "--max-tokens was 2" in batch("in", "--max-tokens", 20).err
    assert "--prompt was" in batch("in", "--retry-unfinished", "--max-tokens", 20, prompt="Other").err

    retry = ("in", "--retry-unfinished", "--max-tokens", 20)
    assert "cut off" not in batch(*retry).err
    whole = lines()
    assert whole[0] == finished and [len(text) for text in column("text")[1:]] == [10, 10]
    assert [line["fastlook"]["settings"]["max_tokens"] for line in whole] == [2, 20, 20]
    keep_lines(0, 1)  # as a kill would leave it
    assert batch(*retry).status == 0 and batch("in", "--max-tokens", 2).status == 0
    assert lines() == whole


def test_a_slow_input_does_not_hold_up_those_after_it(monkeypatch):
    make_images(*(f"{number}.png" for number in range(6)))
    begin, last_begun = fastlook.Model._begin, threading.Event()

    def first_waits_for_last(self, request):
        if request["images"][0].endswith("5.png"):
            last_begun.set()
        assert not request["images"][0].endswith("0.png") or last_begun.wait(30)
        return begin(self, request)

    monkeypatch.setattr(fastlook.Model, "_begin", first_waits_for_last)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    with fastlook.load(tiny_checkpoint("llava"), dtype="float32") as model:
        model._window = 2
        job = Job(input="in", output=Path("out.jsonl"), prompt="?", model=model, options={"max_tokens": 1})
        assert run_job(job).failed == 0
    assert column("image") == [f"in/{number}.png" for number in range(6)]


def test_looping_answers_are_counted():
    make_images("a.png")
    assert "cut off: 0. Looping: 1" in batch("in", "--stop-on-repeat", pattern="(ab){400}").err


def test_results_are_exported_as_tables():
    make_images("a.png")
    rows = [
        {"image": "a.png", "=n": -1, "note": "=1+1", "any": 1},
        {"image": "b.png", "note": " @é", "any": [2]},
    ]
    Path("in/list.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "will hold JSON Lines" in batch("in/list.jsonl", output="out.csv").err
    assert "holds the results" in run("export", "out.csv", "out.csv").err
    assert "must end in .parquet or .csv" in run("export", "out.csv", "a.xlsx").err
    assert [run("export", "out.csv", name).status for name in ("a.csv", "a.parquet")] == [0, 0]

    table = pq.read_table("a.parquet").to_pydict()
    assert all(table[name] == column(name, "out.csv") for name in ("text", "error", "=n", "note", "page"))
    assert table["any"] == ["1", "[2]"] and "fastlook" not in table
    cells = list(csv.DictReader(io.StringIO(Path("a.csv").read_text(encoding="utf-8-sig"))))
    assert [(row["'=n"], row["note"]) for row in cells] == [("-1", "'=1+1"), ("", "' @é")]


def test_pages_drawn_in_other_processes_are_the_same_and_survive_a_crash():
    pdf, limits = encoded(1, 2, kind="PDF"), fastlook.Limits()
    before = set(multiprocessing.active_children())
    processes = PageProcesses(limits, 1)
    ours, theirs = PageReader(limits).read(pdf, 2), processes.read(pdf, 2)
    assert ours.digest == theirs.digest and np.array_equal(ours.pixels, theirs.pixels)
    with pytest.raises(fastlook.InputError, match="has no page 3"):
        processes.read(pdf, 3)
    (child,) = set(multiprocessing.active_children()) - before
    child.kill()
    with pytest.raises(fastlook.InputError, match="drew page 1 died"):
        processes.read(pdf, 1)
    assert processes.read(pdf, 2).digest == ours.digest
    (child,) = set(multiprocessing.active_children()) - before - {child}
    del processes
    gc.collect()
    child.join(60)
    assert child.exitcode == 0
