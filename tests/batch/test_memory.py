import tracemalloc
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import fastlook
from fastlook._batch.job import Job, run_job


class InstantModel:
    """Leaves only the job's own bookkeeping to be measured."""

    supports_images, limits = True, None

    def stream(self, *_, **__):
        return SimpleNamespace(close=lambda: None)

    def generate_each(self, requests):
        return (fastlook.Answer("text", [1], 1, 0, "stop", None) for _ in requests)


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


def test_memory_does_not_grow_with_the_input(monkeypatch):
    monkeypatch.setattr(fastlook, "load", lambda: nullcontext(InstantModel()))
    monkeypatch.setattr("sys.intern", str)  # pathlib interns names, and that table is resized in bursts
    few, many = peak_bytes(200), peak_bytes(1200)
    assert many - few < 1000 * 30  # less than a set of the names would take
