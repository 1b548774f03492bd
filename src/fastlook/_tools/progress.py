"""A bar for the tools' long loops, shown on a terminal only."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], doing: str, unit: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, desc=doing, unit=unit, total=total, leave=False, disable=None)
