import io
import signal

import pytest

from tests.support.command import picture, run

LETTERS = "[a-z]{12}"


@pytest.fixture
def chat(checkpoint, monkeypatch):
    def talk(*lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        return run("chat", "--model", checkpoint, "--regex", LETTERS)

    return talk


def user(text, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def assistant(text):
    return {"role": "assistant", "content": text}


def test_turns_build_on_each_other_and_a_bad_line_loses_nothing(chat, model, tmp_path):
    picture(1).save(path := tmp_path / "a.png")
    turns = [user("What?", picture(1))]
    first = model.generate(turns, regex=LETTERS).text
    second = model.generate([*turns, assistant(first), user("Why?")], regex=LETTERS).text
    alone = model.generate("Why?", regex=LETTERS).text
    assert second != alone

    too_long = "x" * (model.context + 1)
    lines = [f"/image {path}", "/image absent.png", "/imgae", too_long, "What?", "", "/image", "Why?"]
    result = chat(*lines, "/clear", "Why?", "/exit", "Unread")
    assert result.out.split() == [first, second, alone]
    assert (result.status, result.err.count("error: ")) == (1, 4)


@pytest.mark.parametrize("typed", ["{}/it's a.png", '"{}/it\'s a.png"', r"{}/it\'s\ a.png", "~/it's a.png"])
def test_an_image_path_may_have_spaces_and_quotes(chat, tmp_path, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    picture(1).save(tmp_path / "it's a.png")
    result = chat("/image " + typed.format(tmp_path))
    assert result.status == 0 and f"Added {tmp_path}/it's a.png (40x30)" in result.err


def test_ctrl_c_stops_the_answer_and_keeps_what_was_shown(chat, model, monkeypatch, interruptible):
    shown = []

    def show(piece):
        shown.append(str(piece))
        if len(shown) == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("fastlook._cli.ask.print_piece", show)
    result = chat("One", "Two")
    cut, second = "".join(shown).split()
    assert result.status == 0 and len(cut) < 12
    assert second == model.generate([user("One"), assistant(cut), user("Two")], regex=LETTERS).text
