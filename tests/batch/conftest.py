import pytest

import fastlook
from tests.batch.jobs import PATTERN
from tests.support.checkpoints import tiny_checkpoint


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def alone():
    """The library's answer to one request, with no batch job around it."""
    with fastlook.load(tiny_checkpoint("llava"), dtype="float32") as model:
        yield lambda image, prompt="Look.": model.generate(prompt, [image], regex=PATTERN)
