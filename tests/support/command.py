"""Runs the `fastlook` command, in this process or in one of its own."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fastlook._cli import main

SOURCE = Path(__file__).parents[2] / "src"


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(each) for each in arguments])
    return SimpleNamespace(status=ended.value.code, out=out.getvalue(), err=err.getvalue())


def start(*arguments, env=None, **pipes):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE), env.get("PYTHONPATH")]))
    return subprocess.Popen([sys.executable, "-m", "fastlook", *map(str, arguments)], env=env, **pipes)


def picture(number):
    """Noise, so that a tiny model answers each number differently."""
    cells = np.random.default_rng(number).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((40, 30), Image.Resampling.NEAREST)
