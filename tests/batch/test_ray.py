import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fastlook import InputError
from fastlook._batch.ray_cluster import Share, share_out
from tests.batch.jobs import arguments, batch, lines, make_images
from tests.support.command import picture, run, start

# Loaded by every Python process of the run. It notes who reads images, and stops whoever leaves loopback.
WATCHER = """
import os, sys

def note(kind, detail):
    with open(os.path.join(os.environ["WATCH_FOLDER"], kind), "a") as file:
        print(detail, file=file)

def watch(event, values):
    if event == "open" and str(values[0]).endswith(".png"):
        note("readers", os.getpid())
    elif event in ("socket.connect", "socket.getaddrinfo"):
        address = values[1] if event == "socket.connect" else values
        if isinstance(address, tuple) and address[0] not in (None, "127.0.0.1", "::1", "localhost"):
            note("outside", address)
            raise OSError("This test stays on loopback.")

sys.addaudithook(watch)
"""


def test_two_local_workers_give_the_same_results_and_stay_on_loopback(tmp_path):
    pytest.importorskip("ray")
    make_images(os.fsdecode(b"caf\xe9.png"), *(f"{number}.png" for number in range(40)))
    picture(7).save("in/doc.pdf", save_all=True, append_images=[picture(8)])
    Path("in/bad.jpg").write_text("junk")
    sampling = ["--temperature", 1, "--seed", 5]
    assert batch("in", *sampling, output="alone.jsonl").status == 3

    Path("sitecustomize.py").write_text(WATCHER)
    command = arguments("in", "--ray", "--workers", 2, *sampling)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # Ray's sockets need a short path
        env = {"WATCH_FOLDER": str(tmp_path), "RAY_TMPDIR": short, "HOME": short}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        with start(*command, env=env, stderr=subprocess.PIPE, text=True) as process:
            try:
                err = process.communicate(timeout=600)[1]
            finally:
                process.kill()
    assert process.returncode == 3, err
    assert lines() == lines("alone.jsonl")
    assert len(set(Path("readers").read_text().split()) - {str(process.pid)}) == 2
    assert not Path("outside").exists(), Path("outside").read_text()


@pytest.mark.parametrize(
    ("words", "address"),
    [
        (["in"], None),
        (["in", "--ray"], "local"),
        (["--ray", "in"], "local"),
        (["--ray", "auto", "in"], "auto"),
        (["in", "--ray", "127.0.0.1:6379"], "127.0.0.1:6379"),
        (["in", "--ray", "ray://127.0.0.1:10001"], "ray://127.0.0.1:10001"),
    ],
)
def test_the_address_is_optional(monkeypatch, words, address):
    def refuse(job, _):
        raise InputError(f"{job.input} {job.ray}")

    monkeypatch.setattr("fastlook._batch.job.run_job", refuse)
    assert run("batch", "-o", "out.jsonl", *words).err == f"error: in {address}\n"


def test_workers_are_fitted_to_the_cluster():
    head, gpus = {"CPU": 4}, {"CPU": 6, "GPU": 2}
    assert share_out([head, gpus, gpus], None, None) == Share(4, 1, 3)
    assert share_out([head, gpus], None, "cpu") == Share(2, 0, 4)
    assert share_out([head], 3, None) == Share(3, 0, 1)
    for workers, device in [(3, None), (11, "cpu"), (1, "cuda:1")]:  # the first two would wait for ever
        with pytest.raises(InputError):
            share_out([head, gpus], workers, device)


@pytest.mark.parametrize(("address", "named"), [("ray://127.0.0.1:10001", "--ray"), ("auto", "RAY_ADDRESS")])
def test_ray_client_is_refused_with_the_remedy(monkeypatch, address, named):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    monkeypatch.setitem(sys.modules, "ray", None)  # nothing may connect
    make_images("a.png")
    result = batch("in", "--ray", address)
    assert result.status == 1 and f"Ray Client, so {named}" in result.err and "ray job submit" in result.err
