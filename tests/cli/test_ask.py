import json
import subprocess

import pytest

from fastlook import Piece
from fastlook._cli import progress
from fastlook._cli.ask import print_reply
from tests.support.command import picture, run, start
from tests.support.tokens import tiny_tokenizer

LETTERS = "[a-z ]{12}"


def test_ask_prints_the_librarys_answer(checkpoint, model, tmp_path):
    paths = [tmp_path / "one.png", tmp_path / "two.png"]
    for number, path in enumerate(paths):
        picture(number).save(path)
    expected = model.generate("Compare.", paths, regex=LETTERS)
    command = ("ask", "Compare.", *paths, "--model", checkpoint, "--regex", LETTERS)

    streamed = run(*command)
    assert (streamed.status, streamed.out) == (0, expected.text + "\n")

    fields = json.loads(run(*command, "--json").out)
    assert (fields["text"], fields["token_ids"]) == (expected.text, expected.token_ids)
    assert (fields["prompt_tokens"], fields["finish_reason"]) == (expected.prompt_tokens, "stop")
    assert fields["timings"]["ttft_ms"] > 0


def test_an_answer_is_printed_without_its_leading_space(checkpoint, model):
    (the,) = tiny_tokenizer().encode(" the", add_special_tokens=False)
    assert model.generate("Hi", max_tokens=2, logit_bias={the: 100}).text == " the the"
    command = ("ask", "Hi", "--model", checkpoint, "--max-tokens", 2, "--logit-bias", f"{the}=100")
    assert run(*command).out == "the the\n"
    assert run(*command, "--raw").out == run(*command, "--choices", " the the").out == " the the\n"


@pytest.mark.parametrize("terminal", [True, False])
def test_a_slow_first_token_shows_a_clock_on_a_terminal(monkeypatch, capsys, terminal):
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    print_reply(iter([Piece("A "), Piece("cat")]), {})
    out, err = capsys.readouterr()
    assert out == "A cat\n"
    assert "Reading the prompt 00:0" in err and err.endswith(" \r") if terminal else not err


def test_a_bad_image_is_reported_before_the_model_is_looked_for(tmp_path):
    result = run("ask", "Hi", tmp_path / "[bold]\x1b[2J\n.jpg", "--model", tmp_path / "no-model")
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert r"[bold]\x1b[2J\n.jpg' does not exist" in result.err


def test_arguments_in_the_wrong_places_are_pointed_out(checkpoint, tmp_path):
    photo, hint = tmp_path / "photo.png", "The question comes first, in quotes"
    picture(0).save(photo)
    flags = ("--model", checkpoint, "--max-tokens", 1)
    for mistaken in [(photo, "What is this?"), ("What", "is", "this?", photo)]:
        result = run("ask", *mistaken, *flags)
        assert (result.status, result.err.count("\n")) == (1, 1) and hint in result.err
    alone = run("ask", photo, *flags)
    assert alone.status == 0 and "does not see that file" in alone.err
    for in_order in [("Hi", tmp_path / "absent.png"), ("Why? " * 100, photo)]:
        assert hint not in run("ask", *in_order, *flags).err


def test_a_bad_setting_is_one_line(checkpoint):
    result = run("ask", "Hi", "--model", checkpoint, "--temperature", "-1")
    assert (result.status, result.out) == (1, "")
    assert result.err.endswith("error: temperature must be a number from 0 to 100, not -1.0.\n")


def test_a_warning_is_one_line(checkpoint, tmp_path):
    picture(0).save(tmp_path / "scan.tif", save_all=True, append_images=[picture(1)])
    result = run("ask", "Hi", tmp_path / "scan.tif", "--model", checkpoint, "--max-tokens", 1)
    (line,) = [line for line in result.err.splitlines() if "scan.tif" in line or "arning" in line]
    assert result.status == 0 and line.startswith("warning: ") and "has 2 pages" in line


def test_the_models_text_cannot_steer_the_terminal(checkpoint):
    result = run("ask", "Hi", "--model", checkpoint, "--choices", "[red]a[/red]\x1b[2J\x9b\r\n\tb")
    assert result.out == "[red]a[/red]\\x1b[2J\\x9b\n\tb\n"


def test_a_closed_pipe_is_quiet(checkpoint):
    process = start("ask", "Hi", "--model", checkpoint, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    with process:
        err = process.stderr.read()
    assert process.returncode == 1
    assert b"error" not in err.lower() and b"Traceback" not in err
