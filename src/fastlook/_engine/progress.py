"""Shows on stderr that a slow load is under way: a bar on a terminal, and one line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_QUIET_S = 0.5


@contextmanager
def loading_progress(name: str, layers: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call once for each layer."""
    started = time.monotonic()
    with tqdm(total=layers, desc="Loading", unit="layer", leave=False, delay=_QUIET_S, disable=None) as bar:
        owes_line = bar.disable

        def advance() -> None:
            nonlocal owes_line
            bar.update()
            if owes_line and time.monotonic() - started >= _QUIET_S:
                owes_line = False
                print(f"Loading {name!r}", file=sys.stderr, flush=True)

        yield advance
