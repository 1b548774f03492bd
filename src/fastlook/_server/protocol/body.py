"""A request's bytes as JSON, in steps short enough that other clients notice none.

Parsers and decoders hold the GIL until they are done, which for 100 MB is most of a second. Only files make
a body that large, so they are lifted out before parsing, and decoded later, a slice at a time.
"""

import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_to_bytes

import pybase64
from pydantic_core import from_json

from fastlook._errors import InputError
from fastlook._media.encoded import decode_data_url
from fastlook._server.errors import ApiError

_MOST_TEXT_BYTES = 8 * 2**20  # some two million tokens
_MOST_VALUES = 100_000
_LONGEST_WHOLE = 2**16  # a body whose files are parsed with the rest
_SHORTEST_LIFTED = 4096
_SLICE = 2**17
_FILE = re.compile(
    rb'"(?:(?:url|image_url|image|video_url|video)"\s*:\s*"(?=(?i:data:))|(?:data|file_data)"\s*:\s*")'
)
_NOT_MARKS = bytes(set(range(256)) - set(b",[{"))
_UNFINISHED_ESCAPE = re.compile(rb"[\\%].{0,5}\Z", re.DOTALL)


class Body:
    def __init__(self, raw: bytes) -> None:
        self._lifted = dict(_files_in(raw)) if len(raw) > _LONGEST_WHOLE else {}
        self._raw = raw if self._lifted else b""
        self.fields = _parse(self._without_files() if self._lifted else raw)

    def restore_all_but(self, files: Collection[str]) -> bool:
        """Puts back what only looked like a file, such as a tool's argument. Returns whether any did."""
        mistaken = self._lifted.keys() - set(files)
        if mistaken:
            self._lifted = {name: span for name, span in self._lifted.items() if name not in mistaken}
            self.fields = _parse(self._without_files())
        return bool(mistaken)

    def spelled(self, text: str) -> bytes | memoryview:
        """A string of the fields as bytes, or the file that it stands for."""
        return memoryview(self._raw)[slice(*self._lifted[text])] if text in self._lifted else text.encode()

    def file(self, url: str) -> bytes:
        """The bytes of a data URL that is among the fields."""
        if url not in self._lifted:
            return decode_data_url(url)
        start, end = self._lifted[url]
        if self._raw[start : start + 5].lower() == b"data:":
            comma = self._raw.find(b",", start, start + _SHORTEST_LIFTED)
            if comma < 0:
                return decode_data_url("data:")  # says what is missing
            if not self._raw[start:comma].rstrip().lower().endswith(b"base64"):
                return b"".join(self._slices(comma + 1, end))
            start = comma + 1
        with suppress(ValueError):  # nearly every file is plain, and this decoder lets go of the GIL
            return pybase64.b64decode(memoryview(self._raw)[start:end], validate=True)
        decoded, held = [], b""
        for text in self._slices(start, end):
            text = held + b"".join(text.split())
            whole = len(text) - len(text) % 4
            decoded.append(_from_base64(text[:whole]))
            held = text[whole:]
        return b"".join([*decoded, _from_base64(held)])

    def _slices(self, start: int, end: int) -> Iterator[bytes]:
        """Without JSON's escapes or a URL's."""
        while start < end:
            stop = min(start + _SLICE, end)
            if stop < end and (escape := _UNFINISHED_ESCAPE.search(self._raw, stop - 6, stop)):
                stop = escape.start()
            yield unquote_to_bytes(_from_json(b'"%s"' % self._raw[start:stop]))
            start = stop

    def _without_files(self) -> bytes:
        view, kept, position = memoryview(self._raw), [], 0
        for name, (start, end) in self._lifted.items():
            kept += [view[position:start], memoryview(name.encode())]
            position = end
        kept.append(view[position:])
        _check_size(sum(map(len, kept)))
        return b"".join(kept)


def _files_in(raw: bytes) -> Iterator[tuple[str, tuple[int, int]]]:
    """A name to stand for each long file, and its place. Looks no further than the text may reach."""
    position, room, secret = 0, _MOST_TEXT_BYTES, secrets.token_hex(8)
    while (found := _FILE.search(raw, position, position + room)) and (
        end := raw.find(b'"', found.end())
    ) > 0:
        lifts = end - found.end() >= _SHORTEST_LIFTED and raw[end - 1 : end] != b"\\"
        if lifts:
            yield f"data:{secret}{end}", (found.end(), end)
        room -= (found.end() if lifts else end) - position
        position = end


def check_values(text: bytes) -> None:
    """Counts what parsing this JSON would build: the commas and opening brackets outside its strings."""
    values, in_string, escape = 0, 0, b""
    for start in range(0, len(text), _SLICE) if len(text) > 2 * _MOST_VALUES else ():
        plain = (escape + text[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts, escape = plain.split(b'"'), b"\\" * plain.endswith(b"\\")
        values += len(b"".join(parts[in_string::2]).translate(None, _NOT_MARKS))
        in_string = (in_string + len(parts) - 1) % 2
        if values > _MOST_VALUES:
            problem = f"The request holds more than {_MOST_VALUES:,} JSON values. Send fewer."
            raise ApiError(413, problem, code="request_too_large")


def _parse(text: bytes) -> dict[str, Any]:
    _check_size(len(text))
    check_values(text)
    fields = _from_json(text)
    if not isinstance(fields, dict):
        raise InputError("The body must be a JSON object.")
    return fields


def _check_size(size: int) -> None:
    if size > _MOST_TEXT_BYTES:
        problem = (
            f"Besides its pictures and files, the request has over {_MOST_TEXT_BYTES:,} bytes. Shorten it."
        )
        raise ApiError(400, problem, code="context_length_exceeded")


def _from_json(text: bytes) -> Any:
    try:
        return from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None


def _from_base64(text: bytes) -> bytes:
    return decode_data_url(f"data:;base64,{text.decode('latin-1')}")
