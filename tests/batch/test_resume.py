import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from fastlook._batch.job import Job, run_job
from fastlook._batch.settings import describe_settings
from tests.batch.jobs import arguments, batch, column, keep_lines, lines, make_images
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import start

OUT = Path("out.jsonl")


def test_a_killed_run_resumes_with_nothing_lost_or_doubled():
    names = [f"{number:02}.png" for number in range(30)]
    make_images(*names)
    Path("in/list.csv").write_text("\n".join(["image", *names]))
    assert batch("in/list.csv", output="whole.jsonl").status == 0
    job = ("in/list.csv", "--captions")
    Path("in/20.png").rename("aside")
    os.mkfifo("in/20.png")  # reading it waits, so the run cannot end before the kill
    with start(*arguments(*job), stderr=subprocess.DEVNULL) as process:
        try:
            while not (OUT.exists() and OUT.stat().st_size):
                assert process.poll() is None
                time.sleep(0.01)
            rival = batch()
        finally:
            process.kill()
    assert rival.status == 1 and "Another run is writing" in rival.err
    assert process.returncode == -signal.SIGKILL and 0 < OUT.read_bytes().count(b"\n") <= 20

    Path("aside").replace("in/20.png")
    assert batch(*job).status == 0
    assert lines() == lines("whole.jsonl")
    assert [path.read_text() for path in sorted(Path("in").glob("*.txt"))] == column("text")


@pytest.mark.parametrize(("cut", "padding"), [(1, b""), (2, b""), (60, b"\0\0"), (-3, b""), (0, b"")])
def test_a_torn_last_line_is_mended(cut, padding):
    make_images("a.png", "b.png", "c.png")
    batch()
    whole = OUT.read_bytes()
    first, second, _ = whole.splitlines(keepends=True)
    OUT.write_bytes(first + second[:-cut] + padding)
    assert batch().status == 0 and OUT.read_bytes() == whole


@pytest.mark.parametrize(
    "content", [b"my notes", b'{"image": "in/a.png"}', b'{"image": "in/a\n\n', b"\xff\n"]
)
def test_a_file_that_is_not_results_is_left_alone(content):
    make_images("a.png")
    OUT.write_bytes(content)
    result = batch()
    assert result.status == 1 and "Line 1 of out.jsonl is not a result" in result.err
    assert OUT.read_bytes() == content


def test_other_settings_are_refused_by_name():
    make_images("a.png")
    model = shutil.copytree(tiny_checkpoint("llava"), "moved/tiny-llava")
    batch()
    before = OUT.read_bytes()
    assert batch("in", "--device", "cpu", "--max-images", 3, model=model).status == 0
    assert "--prompt was 'Look.' and is now 'See.'" in batch(prompt="See.").err
    assert "--seed was not set and is now 0" in batch("in", "--seed", 0).err
    assert "--quantize was not set" in batch("in", "--quantize", "int8").err
    weights = Path(model, "model.safetensors")
    data = weights.read_bytes()
    weights.write_bytes(data[: len(data) // 2] + data[len(data) // 2 :][::-1])  # as if trained again
    result = batch(model=model)
    assert result.status == 1 and "--model was 'tiny-llava@" in result.err
    assert OUT.read_bytes() == before


def test_retry_errors_replaces_error_lines_and_nothing_else():
    make_images("a.png", "b.png")
    good = Path("in/a.png").read_bytes()
    Path("in/a.png").write_bytes(b"junk")
    assert batch().status == 3
    Path("in/a.png").write_bytes(good)
    before = lines()
    assert batch().status == 3 and lines() == before
    assert batch("in", "--retry-errors", "--device", "nonsense").status == 1 and lines() == before
    assert batch("in", "--retry-errors").status == 0
    assert column("image") == ["in/b.png", "in/a.png"] and lines()[0] == before[1] and all(column("text"))


def test_rows_with_one_image_resume_one_for_one():
    make_images("a.png")
    manifest = Path("list.csv")
    manifest.write_text("image,id\nin/a.png,1\nin/a.png,2\nin/a.png,2\nin/a.png,3\n")
    batch("list.csv")
    keep_lines(1, 3)
    manifest.write_text("image,id\nin/a.png,3\nin/a.png,2\nin/a.png,1\nin/a.png,2\n")
    batch("list.csv")
    assert sorted(column("id")) == ["1", "2", "2", "3"]
    manifest.write_text(manifest.read_text().replace("id", "label"))
    assert batch("list.csv").status == 0 and len(lines()) == 4


def test_a_row_may_be_added_but_its_prompt_may_not_change():
    make_images("a.png")
    manifest = Path("list.csv")
    for rows in ["in/a.png,One", "in/a.png,Two\nin/a.png,One"]:
        manifest.write_text(f"image,prompt\n{rows}")
        assert batch("list.csv").status == 0
    manifest.write_text("image,prompt\nin/a.png,One\nin/a.png,Three")
    assert "the prompt for in/a.png has changed" in batch("list.csv").err
    assert column("prompt") == ["One", "Two"]


def test_a_file_is_known_however_it_is_reached(tmp_path, monkeypatch):
    make_images("a.png")
    batch()
    Path("link").symlink_to("in")
    for spelling in [tmp_path / "in", "./in/", "link", "in/*.png"]:
        assert batch(spelling).status == 0 and len(lines()) == 1
    Path("deep").mkdir()
    shutil.copy(OUT, "deep")
    assert batch(output="deep/out.jsonl").status == 0 and len(lines("deep/out.jsonl")) == 1

    monkeypatch.chdir("deep")  # another file that goes by the same name
    make_images("a.png")
    assert "not in this input: 1" in batch(output="../out.jsonl").err
    assert len(lines("../out.jsonl")) == 2


def test_format_1_still_resumes():
    shutil.copy(Path(__file__).with_name("results-format-1.jsonl"), OUT)
    before = OUT.read_bytes()
    make_images("a.png", os.fsdecode(b"caf\xe9 1.png"), "bad.png")
    shutil.copy("in/a.png", "z.png")
    Path("in/a.csv").write_text("image,prompt,text\n../z.png,Which colour?,red\nabsent.png,,\n")
    options = {"max_tokens": 3, "stop": ["x" * 1000], "logit_bias": {7: -1.5}}
    job = {"output": OUT, "prompt": "What is it?", "options": options}
    job["loading"] = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "device": "none: nothing may load"}
    for source, counts in [("in", (3, 3, 1, 2)), ("in/a.csv", (2, 2, 1, 3))]:
        tally = run_job(Job(input=source, **job))
        assert (tally.total, tally.resumed, tally.failed, tally.strays) == counts
    assert OUT.read_bytes() == before


def test_a_checkpoints_fingerprint_is_part_of_the_format():
    Path("mine").mkdir()
    Path("mine/config.json").write_text("{}")
    Path("mine/model.safetensors").write_bytes(bytes(range(251)) * 4000)
    Path("mine/README.md").write_text("This does not count.")
    assert describe_settings(None, {"model": "mine"}, {}) == {"model": "mine@b1ec227c6db59a9c"}


def test_a_later_format_is_refused():
    make_images("a.png")
    OUT.write_text('{"fastlook": {"format": 2}}\n')
    assert "has format 2" in batch().err


def test_retrying_keeps_the_errors_of_another_input_and_drops_those_of_files_that_are_gone():
    make_images("p/bad.png", "p/gone.png", "q/a.png")
    for name in ("bad", "gone"):
        Path(f"in/p/{name}.png").write_bytes(b"junk")
    batch("in/p")
    Path("in/p/gone.png").unlink()
    assert batch("in/q", "--retry-errors").status == 0
    assert column("image") == ["in/p/bad.png", "in/q/a.png"]


def test_an_answer_that_is_matched_by_name_alone_is_warned_of(monkeypatch):
    make_images("a.png")
    batch()
    assert "no longer where" not in batch().err
    Path("elsewhere").mkdir()
    Path("in").rename("elsewhere/in")
    monkeypatch.chdir("elsewhere")
    assert "no longer where it was: 1." in batch(output="../out.jsonl").err
