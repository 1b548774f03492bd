"""The unit of a batch job."""

from dataclasses import dataclass, field
from typing import Any

Outcome = dict[str, Any]  # "error", or the fields of an answer


@dataclass(frozen=True)
class Task:
    """One image or page with one prompt, which becomes one line of the results."""

    image: str  # as the user wrote it, or as it was found
    source: str  # an absolute path or a URL; empty for a manifest row that names no image
    page: int = 1
    pages: int = 1
    row: int = 0  # its line in a manifest
    prompt: str | None = None  # a manifest row's own
    columns: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # known before any model is loaded
