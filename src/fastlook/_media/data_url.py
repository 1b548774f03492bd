"""The bytes in a data URL. Nothing here opens a file or a connection."""

import binascii
from contextlib import suppress
from urllib.parse import unquote_to_bytes

from fastlook._errors import InputError

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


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
