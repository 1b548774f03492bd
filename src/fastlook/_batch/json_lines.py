"""JSON that every reader accepts: valid UTF-8, finite numbers, and no line break inside a line."""

import json
import math
import re
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
_BREAK_OR_CONTROL = re.compile("[\x7f-\x9f\u2028\u2029]")


def parse_json(text: str | bytes) -> Any:
    """NaN and infinities, which JSON cannot hold, become null. Raises ValueError."""
    try:
        return json.loads(text, parse_constant=lambda _: None, parse_float=_finite)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at character {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def encode_json(value: Any, *, sort_keys: bool = False) -> bytes:
    r"""A file name's bytes that are not UTF-8 are spelled out, as in caf\xe9.jpg."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=sort_keys)
    text = _BREAK_OR_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return _SURROGATE.sub(_spell_out, text).encode()


def _finite(literal: str) -> float | None:
    return number if math.isfinite(number := float(literal)) else None


def _spell_out(found: re.Match[str]) -> str:
    code = ord(found[0])
    return f"\\\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\\\u{code:04x}"
