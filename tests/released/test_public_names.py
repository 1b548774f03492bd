import fastlook
from tests.support.command import python

PROGRAM = """
import sys, fastlook
assert "torch" not in sys.modules
print(fastlook.compat.HFGenerator.__name__, *(getattr(fastlook, name).__name__ for name in fastlook.__all__))
"""


def test_one_import_reaches_every_public_name():
    assert python("-c", PROGRAM).stdout.split() == ["HFGenerator", *fastlook.__all__]
