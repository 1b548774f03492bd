import json

import pytest

from tests.support.oracle import random_image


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
