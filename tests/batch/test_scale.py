"""Long jobs: what grows with their inputs, and what happens when a disk fills."""

import resource
import sqlite3
import tracemalloc
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

import fastlook
from fastlook._batch.job import Job, run_job
from tests.batch.jobs import batch, column
from tests.support.command import picture


class InstantModel:
    """Leaves only the job's own bookkeeping to be measured."""

    supports_images, limits, device = True, None, SimpleNamespace(type="cpu")
    _runner = SimpleNamespace()

    def stream(self, *_, **__):
        return SimpleNamespace(close=lambda: None)

    def generate_each(self, requests):
        return (fastlook.Answer("text", [1], 1, 0, "stop", None) for _ in requests)


@pytest.fixture
def instant(monkeypatch):
    monkeypatch.setattr(fastlook, "load", lambda **_: nullcontext(InstantModel()))


def peak_bytes(count):
    """Of a run and of its resumption."""
    folder = Path(str(count))
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.png").touch()
    tracemalloc.start()
    try:
        for _ in range(2):
            assert run_job(Job(input=str(folder), output=Path(f"{count}.jsonl"), prompt="?")).done == count
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_input(instant, monkeypatch):
    monkeypatch.setattr("sys.intern", str)  # pathlib interns names, and that table is resized in bursts
    few, many = peak_bytes(200), peak_bytes(1200)
    assert many - few < 1000 * 30  # less than a set of the names would take


@pytest.mark.parametrize("image", ["http://127.0.0.1/a.jpg", "absent.jpg", "list.csv"])
@pytest.mark.parametrize("column", ["prompt", "id"])
def test_resuming_rows_that_share_an_image_takes_steps_in_proportion(instant, monkeypatch, image, column):
    connect, steps = sqlite3.connect, []

    def counting(name):
        database = connect(name)
        database.set_progress_handler(lambda: steps.append(1), 10)
        return database

    def steps_to_resume(rows):
        Path("list.csv").write_text(f"image,{column}\n" + "".join(f"{image},q{n}\n" for n in range(rows)))
        for _ in range(2):
            steps.clear()
            tally = run_job(Job(input="list.csv", output=Path(f"{rows}.jsonl"), prompt="?"))
        assert tally.resumed == rows
        return len(steps)

    monkeypatch.setattr(sqlite3, "connect", counting)
    assert steps_to_resume(200) < 11 * steps_to_resume(20)


@pytest.mark.parametrize("name", ["scan.tif", "scan.pdf"])
def test_a_file_is_opened_once_to_list_its_pages_and_once_to_read_them(name, monkeypatch):
    picture(0).save(name, save_all=True, append_images=[picture(n) for n in range(1, 6)])
    opened = []

    def noting(path, *more, real=open, **named):
        opened.append(str(path))
        return real(path, *more, **named)

    monkeypatch.setattr("builtins.open", noting)
    assert batch(name).status == 0 and column("page") == [1, 2, 3, 4, 5, 6]
    assert opened.count(str(Path(name).absolute())) == 2


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_named_and_the_job_resumes(instant):
    names = [f"{n}.jpg" for n in range(40)]
    Path("list.csv").write_text("\n".join(["image", *names]))
    with files_of_at_most(2000):
        result = batch("list.csv", model="none")
    assert result.status == 1 and "Cannot write out.jsonl: File too large. Free" in result.err
    assert batch("list.csv", model="none").status == 0 and column("image") == names


def test_a_full_temporary_folder_is_named(instant, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    Path("list.csv").write_text("\n".join(["image", *(f"{n}.jpg" for n in range(3000))]))
    with files_of_at_most(2000):
        result = batch("list.csv", model="none")
    assert result.status == 1 and f"temporary folder {tmp_path}" in result.err and "TMPDIR" in result.err
