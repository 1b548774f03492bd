import fastlook
from fastlook._engine import progress
from tests.support.checkpoints import tiny_checkpoint


def test_a_slow_load_writes_one_line_to_a_log(monkeypatch, capsys):
    folder = tiny_checkpoint("llama")
    capsys.readouterr()
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    with fastlook.load(folder, device="cpu", dtype="float32") as model:
        assert capsys.readouterr().err == f"Loading {model.name!r}\n"
