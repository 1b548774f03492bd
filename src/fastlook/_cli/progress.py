"""Progress on stderr: the wait for a first token, and a batch job's rate and time left."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from tqdm import tqdm

if TYPE_CHECKING:
    from fastlook._batch.job import Tally

_LOG_SECONDS = 10
_FIGURES = "{n_fmt}/{total_fmt}{postfix}, {rate_noinv_fmt}, {remaining} left"
_QUIET_S, _TICK_S = 1.0, 0.25


@contextmanager
def waiting(doing: str) -> Iterator[None]:
    """A clock on a terminal, once the wait is long."""
    over = threading.Event()

    def tick() -> None:
        with tqdm(
            desc=doing, bar_format="{desc} {elapsed}", leave=False, delay=_QUIET_S, disable=None
        ) as bar:
            while not over.wait(_TICK_S):
                bar.update()

    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield
    finally:
        over.set()
        clock.join()


class BatchProgress:
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._bar: tqdm | None = None

    def show(self, tally: "Tally") -> None:
        failures = f"{tally.failed} failed"
        if self._bar is None:
            on_terminal = sys.stderr.isatty()
            self._bar = (tqdm if on_terminal else _Log)(
                total=tally.total,
                initial=tally.done,
                postfix=failures,
                unit=f" {self._unit}",
                bar_format="{percentage:3.0f}% |{bar}| " + _FIGURES if on_terminal else _FIGURES,
                mininterval=0.2 if on_terminal else _LOG_SECONDS,
                miniters=1,
                smoothing=0,  # answers come in bursts, so only the mean rate says much
            )
        self._bar.set_postfix_str(failures, refresh=False)
        self._bar.update(tally.done - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


class _Log(tqdm):
    disable: bool  # set by tqdm, and true once the bar is closed

    def display(self, *_: object, **__: object) -> None:
        print(self, file=sys.stderr, flush=True)

    def close(self) -> None:
        if not self.disable:
            self.display()
            self.disable = True
