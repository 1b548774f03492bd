import json

import pytest

from fastlook._cli import main
from tests.support.oracle import random_image


@pytest.fixture
def command(capsys):
    """Runs `fastlook` in this process. Returns its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        return exit_.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def manifest(tmp_path):
    """Writes rows as JSONL, beside the pictures 0.png to 11.png."""
    folder = tmp_path / "data"
    folder.mkdir()
    for seed in range(12):
        random_image(70, 50, seed).save(folder / f"{seed}.png")

    def write(*rows, name="rows.jsonl"):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder / name

    return write
