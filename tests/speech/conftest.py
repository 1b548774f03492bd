import pytest

import fastlook
from tests.kernels.conftest import fast_ops  # noqa: F401
from tests.speech import tiny


@pytest.fixture(scope="session")
def folder():
    pytest.importorskip("torchaudio", reason="the codec needs the speech extra")
    return tiny.with_codec()


@pytest.fixture(scope="session")
def speaker(folder):
    with fastlook.load(folder, device="cpu", dtype="float32") as model:
        yield model


@pytest.fixture
def soundfile():
    return pytest.importorskip("soundfile", reason="sound files need the speech extra")
