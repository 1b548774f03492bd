"""Writing text that came from a model, a file name or an error, so that a terminal shows it as text."""

import json
import re
import sys
from typing import Any

# Control characters other than tab and line feed, and the stand-ins for a file name's non-UTF-8 bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def as_text(text: str) -> str:
    """Spell out whatever a terminal would obey rather than show."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def print_piece(piece: str) -> None:
    sys.stdout.write(as_text(piece.replace("\r", "")))
    sys.stdout.flush()


def print_json(value: Any) -> None:
    line = json.dumps(value, ensure_ascii=False)
    print(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line), flush=True)


def print_note(message: object) -> None:
    """One line on stderr."""
    print(as_text(re.sub(r"\s*\n\s*", " ", str(message).strip())), file=sys.stderr, flush=True)


def print_error(error: object) -> None:
    print_note(f"error: {error}")


def show_warning(message: object, *_where: object, **_more: object) -> None:
    """Takes the place of `warnings.showwarning`."""
    print_note(f"warning: {message}")
