"""Copies of images that are read later. An iterator may refill one buffer, or turn one file's frames."""

import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from PIL import Image

from fastlook._errors import InputError
from fastlook._limits import Limits
from fastlook._media.arrays import is_array
from fastlook._media.encoded import read_encoded
from fastlook._media.reader import read_image


def snapshot(value: Any, limits: Limits) -> Any:
    """An image, or lists and dicts that hold some, as they are now. Paths and functions stay lazy."""
    try:
        if isinstance(value, Image.Image) or is_array(value):
            return read_image(value, limits=limits)
        if callable(getattr(value, "read", None)):
            file = io.BytesIO(read_encoded(value, limits).data)
            file.name = getattr(value, "name", None)
            return file
    except InputError as error:
        return _failing(error)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Mapping):
        return {key: snapshot(item, limits) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [snapshot(item, limits) for item in value]
    return value


def _failing(error: InputError) -> Callable[[], NoReturn]:
    """The error belongs to one request, and is raised when that one reads its image."""

    def fail() -> NoReturn:
        raise error

    return fail
