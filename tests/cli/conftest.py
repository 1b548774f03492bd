import pytest

import fastlook
from tests.support.checkpoints import tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint():
    return tiny_checkpoint("llava")


@pytest.fixture(scope="module")
def model(checkpoint):
    with fastlook.load(checkpoint) as loaded:
        yield loaded
