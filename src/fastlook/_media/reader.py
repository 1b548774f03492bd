"""The one way in for images."""

import io
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any, NoReturn, TypeAlias, Union

import numpy as np
from PIL import Image

from fastlook._errors import FastlookWarning, InputError
from fastlook._limits import Limits
from fastlook._media.arrays import from_array, is_array
from fastlook._media.document import Document
from fastlook._media.encoded import Encoded, read_encoded

if TYPE_CHECKING:
    from torch import Tensor

ImageSource: TypeAlias = Union[
    str, os.PathLike[str], bytes, bytearray, memoryview, IO[bytes], Image.Image, np.ndarray, "Tensor"
]


def read_image(source: ImageSource, *, page: int | None = None, limits: Limits | None = None) -> Image.Image:
    """Returns the upright 8-bit sRGB image that a model will see.

    `source` is a path, an http(s) or data URL, bytes, a binary file, a PIL image, an array or a tensor.
    `page` counts from 1 and chooses among the pages of a PDF or TIFF. Raises `InputError`.
    """
    limits, page = limits or Limits(), _page_number(page)
    document = Document(gather(source, limits), limits, every_frame=page is not None)
    image = document.read(page or 1)
    if page is None:
        warn_of_other_pages(document.label, document.pages)
    return _plain(image, source)


def read_pages(source: ImageSource, *, limits: Limits | None = None) -> Iterator[Image.Image]:
    """Yields each page of a PDF or TIFF as `read_image` would return it. Any other image is one page.

    The file is opened once, by this call, and a page is decoded when it is asked for. Raises `InputError`.
    """
    document = open_document(source, limits)
    return (_plain(document.read(page), source) for page in range(1, document.pages + 1))


def open_document(source: ImageSource, limits: Limits | None = None) -> Document:
    limits = limits or Limits()
    return Document(gather(source, limits), limits)


def count_pages(source: ImageSource, limits: Limits | None = None) -> int:
    """Decodes nothing."""
    return open_document(source, limits).pages


def gather(source: ImageSource, limits: Limits) -> Encoded | Image.Image:
    """Brings a source into memory, undecoded."""
    if isinstance(source, Image.Image):
        return source
    return from_array(source, limits) if is_array(source) else read_encoded(source, limits)


def warn_of_other_pages(label: str, pages: int) -> None:
    if pages > 1:
        rest = "page 2 is" if pages == 2 else f"pages 2 to {pages} are"
        warnings.warn(
            f"{label} has {pages} pages. Page 1 is used, and {rest} left out. "
            "Choose one with read_image(source, page=N).",
            FastlookWarning,
            stacklevel=3,
        )


def snapshot(value: Any, limits: Limits) -> Any:
    """An image, or lists and dicts that hold some, as they are now. Paths and functions stay lazy.

    They are read later, and by then an iterator may have refilled its buffer or turned its file's frames.
    """
    if is_array(value) and value.ndim == 4:  # a clip's frames
        return [snapshot(frame, limits) for frame in value]
    try:
        if isinstance(value, Image.Image) or is_array(value):
            return read_image(value, limits=limits)
        if callable(getattr(value, "read", None)):
            most = max(
                limits.max_image_bytes, limits.max_video_bytes
            )  # its own limit applies when it is read
            file = io.BytesIO(read_encoded(value, replace(limits, max_image_bytes=most)).data)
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


def bytes_in(value: Any) -> int:
    """The memory that a `snapshot` holds."""
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    if isinstance(value, io.BytesIO):
        return len(value.getvalue())
    if isinstance(value, Mapping | list | tuple):
        return sum(map(bytes_in, value.values() if isinstance(value, Mapping) else value))
    return len(value) if isinstance(value, bytes | str) else 0


def _failing(error: InputError) -> Callable[[], NoReturn]:
    """The error belongs to one request, and is raised when that one reads its image."""

    def fail() -> NoReturn:
        raise error

    return fail


def _plain(image: Image.Image, source: ImageSource) -> Image.Image:
    """An image of its own with no metadata, so that reading it again changes nothing."""
    if type(image) is not Image.Image or image is source:
        image = image.copy()
    image.info = {}
    return image


def _page_number(page: Any) -> int | None:
    if page is None:
        return None
    if isinstance(page, bool) or not hasattr(page, "__index__") or operator.index(page) < 1:
        raise InputError(f"page counts from 1, and cannot be {page!r}.", "page")
    return operator.index(page)
