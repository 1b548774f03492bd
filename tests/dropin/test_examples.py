import runpy
import sys
from pathlib import Path

import pytest

import fastlook
from tests.support.checkpoints import tiny_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples"
ABOUT_THE_PHOTO = ("llava", "What is in this photo?", EXAMPLES / "photo.jpg")
SCRIPTS = {
    "ask.py": ABOUT_THE_PHOTO,
    "from_transformers.py": ABOUT_THE_PHOTO,
    "hf_generator.py": ("llama", "Why is the sky blue?", None),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_example_prints_the_answer(script, monkeypatch, capsys):
    family, *request = SCRIPTS[script]
    folder = tiny_checkpoint(family)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with fastlook.load(folder, dtype=None if script == "ask.py" else "float32") as model:
        expected = model.generate(*request, max_tokens=40).text
    monkeypatch.setattr(sys, "argv", [script, str(folder)])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert expected and capsys.readouterr().out == expected + "\n"


def test_the_graph_example_compares_both_ways(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["graph_runner.py", "--layers", "1", "--width", "256", "--tokens", "4"])
    runpy.run_path(str(EXAMPLES / "graph_runner.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 0.05
