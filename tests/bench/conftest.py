import pytest

from fastlook._bench.presets import PRESETS
from tests.support.full_size import tiny_preset


@pytest.fixture
def tiny(monkeypatch):
    """The name of a preset that runs in moments."""
    monkeypatch.setitem(PRESETS, "tiny", tiny_preset())
    return "tiny"
