"""The bytes of an image, from wherever it is kept."""

import binascii
import os
import re
import stat
import threading
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from fastlook._errors import InputError
from fastlook._limits import Limits, check_bytes

_CHUNK_BYTES = 4 * 2**20
_LABEL_CHARACTERS = 200
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LOCKS = tuple(threading.Lock() for _ in range(61))


@dataclass(frozen=True)
class Encoded:
    data: bytes
    label: str  # how a message begins when it speaks of this image


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://", "data:"))


def label_of(name: str) -> str:
    """A name as quoted text, with no control characters and of bounded length."""
    if len(name) > _LABEL_CHARACTERS:
        name = f"{name[: _LABEL_CHARACTERS // 2]}...{name[-_LABEL_CHARACTERS // 2 :]}"
    return f"Image {name!r}"


def lock_for(shared: object) -> AbstractContextManager[Any]:
    """For a caller's own object: one open file or unread PIL image may be given to many requests."""
    return _LOCKS[id(shared) % len(_LOCKS)]


def read_encoded(source: Any, limits: Limits) -> Encoded:
    encoded = _read(source, limits)
    check_bytes(len(encoded.data), encoded.label, limits)
    if not encoded.data:
        raise InputError(f"{encoded.label} is empty.", "images")
    return encoded


def _read(source: Any, limits: Limits) -> Encoded:
    if isinstance(source, bytes | bytearray | memoryview):
        return Encoded(bytes(source), "The image")
    if isinstance(source, str):
        scheme = source[:8].lower()
        if scheme.startswith(("http://", "https://")):
            from fastlook._media.download import download  # httpx is slow to import

            # Passwords and signed queries stay out of messages, which end up in logs.
            label = label_of(re.sub(r"(?<=://)[^/]*@", "", re.split(r"[?#]", source)[0]))
            return Encoded(download(source, label, limits), label)
        if scheme.startswith("data:"):
            return _read_data_url(source, limits)
        if scheme.startswith("file://"):
            return _read_path(unquote(source[7:].removeprefix("localhost")), limits)
    if isinstance(source, str | os.PathLike):
        return _read_path(os.fsdecode(source), limits)
    if callable(getattr(source, "read", None)):
        name = getattr(source, "name", None)
        with lock_for(source):
            return _read_file(source, label_of(name) if isinstance(name, str) else "The image", limits)
    raise InputError(
        "An image is a path, a URL, bytes, a binary file, a PIL image or an array, "
        f"not {type(source).__name__}.",
        "images",
    )


def _read_path(path: str, limits: Limits) -> Encoded:
    label = label_of(path)
    try:
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123 (Path('') is a folder)
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode):
                check_bytes(status.st_size, label, limits)
            return _read_file(file, label, limits)
    except InputError:
        raise
    except FileNotFoundError:
        hint = " Only http, https, file and data URLs are read." if re.match(r"\w+://", path) else ""
        raise InputError(f"{label} does not exist.{hint}", "images") from None
    except IsADirectoryError:
        raise InputError(f"{label} is a folder, not a file.", "images") from None
    except (OSError, ValueError) as error:
        raise _unreadable(label, error) from error


def _read_file(file: Any, label: str, limits: Limits) -> Encoded:
    """Reads from the start where the file can seek, as Pillow does: a buffer just written is at its end."""
    chunks: list[bytes] = []
    count = 0
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        while count <= limits.max_image_bytes and (chunk := file.read(_CHUNK_BYTES)):
            chunks.append(chunk)
            count += len(chunk)
        return Encoded(b"".join(chunks), label)
    except (UnicodeDecodeError, TypeError):
        raise InputError(f"{label} is open as text. Open it with mode 'rb'.", "images") from None
    except (OSError, ValueError) as error:
        raise _unreadable(label, error) from error


def _read_data_url(url: str, limits: Limits) -> Encoded:
    label = "The data URL"
    least = (len(url) - url.find(",") - 1) // 4  # no encoding spends more than four characters on a byte
    check_bytes(least, label, limits)
    return Encoded(decode_data_url(url), label)


def decode_data_url(url: str) -> bytes:
    """The MIME label is ignored, since the format comes from the bytes."""
    label, comma, payload = url.partition(",")
    if not comma:
        raise InputError("The data URL has no comma. Its form is data:image/png;base64,DATA.", "images")
    if not label.rstrip().lower().endswith("base64"):
        return _unescaped(payload)
    with suppress(ValueError):
        return binascii.a2b_base64(payload, strict_mode=True)
    # Some clients wrap lines, escape characters, drop the padding or use the URL-safe alphabet.
    data = b"".join(_unescaped(payload).translate(_FROM_URL_SAFE).split()).rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InputError(f"The data URL is not valid base64: {error}.", "images") from None


def _unescaped(text: str) -> bytes:
    return unquote_to_bytes(text.encode(errors="replace"))


def _unreadable(label: str, error: Exception) -> InputError:
    return InputError(f"{label} cannot be read: {getattr(error, 'strerror', None) or error}.", "images")
