"""Work that must not share this process's imports, CUDA context or memory."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from fastlook._errors import FastlookError


def run_module(
    name: str,
    arguments: Sequence[str],
    failure: Callable[[str], FastlookError],
    variables: Mapping[str, str] | None = None,
) -> str:
    """Returns what it printed, or raises what `failure` makes of the cause."""
    command, environment = [sys.executable, "-m", name, *arguments], {**os.environ, **(variables or {})}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise failure(finished.stderr.strip().rpartition("\n")[2] or f"exit status {finished.returncode}")
    return finished.stdout
