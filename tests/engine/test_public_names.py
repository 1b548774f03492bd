import os
import subprocess
import sys
from pathlib import Path

import fastlook

PROGRAM = """
import sys, fastlook
assert "torch" not in sys.modules
print(fastlook.compat.HFGenerator.__name__, *(getattr(fastlook, name).__name__ for name in fastlook.__all__))
"""


def test_one_import_reaches_every_public_name():
    environment = os.environ | {"PYTHONPATH": str(Path(fastlook.__file__).parents[1])}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert printed.split() == ["HFGenerator", *fastlook.__all__]
