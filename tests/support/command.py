"""Runs the `fastlook` command, in this process or in one of its own, and Python in a fresh one."""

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

ROOT = Path(__file__).parents[2]


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(each) for each in arguments])
    return SimpleNamespace(status=ended.value.code, out=out.getvalue(), err=err.getvalue())


def _environment(changes):
    """A child imports this checkout and its tests, whatever is installed."""
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (changes or {})
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), env.get("PYTHONPATH")]))
    return {name: value for name, value in env.items() if value is not None}


def start(*arguments, env=None, **pipes):
    """`env` changes the environment, where None removes a variable."""
    command = [sys.executable, "-m", "fastlook", *map(str, arguments)]
    return subprocess.Popen(command, env=_environment(env), **pipes)


def python(*arguments, env=None, **options):
    """Runs the interpreter, which must succeed. The result holds `stdout` and `stderr`."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=_environment(env), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def picture(number):
    """Noise, so that a tiny model answers each number differently."""
    cells = np.random.default_rng(number).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((40, 30), Image.Resampling.NEAREST)
