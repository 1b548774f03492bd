"""The one way in for images."""

import operator
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from PIL import Image

from fastlook._errors import FastlookWarning, InputError, LimitError
from fastlook._limits import Limits
from fastlook._media import formats, heic
from fastlook._media.arrays import from_array, is_array
from fastlook._media.bounds import check_page, check_pixels
from fastlook._media.encoded import Encoded, label_of, read_encoded
from fastlook._media.locks import lock_for
from fastlook._media.srgb import normalize

if TYPE_CHECKING:
    from torch import Tensor

ImageSource: TypeAlias = Union[
    str, os.PathLike[str], bytes, bytearray, memoryview, IO[bytes], Image.Image, np.ndarray, "Tensor"
]


@dataclass(frozen=True)
class Decoded:
    image: Image.Image  # upright RGB; may be the caller's own object
    pages: int  # more than 1 only if nobody chose among them
    label: str


def read_image(source: ImageSource, *, page: int | None = None, limits: Limits | None = None) -> Image.Image:
    """Returns the upright 8-bit sRGB image that a model will see.

    `source` is a path, an http(s) or data URL, bytes, a binary file, a PIL image, an array or a tensor.
    `page` counts from 1 and chooses among the pages of a PDF or TIFF. Raises `InputError`.
    """
    limits = limits or Limits()
    decoded = decode(gather(source, limits), _page_number(page), limits)
    if page is None:
        warn_of_other_pages(decoded.label, decoded.pages)
    # A plain image with no metadata, so that reading it again changes nothing.
    plain = type(decoded.image) is Image.Image and decoded.image is not source
    image = decoded.image if plain else decoded.image.copy()
    image.info = {}
    return image


def count_pages(source: ImageSource, limits: Limits | None = None) -> int:
    """The number of pages of a PDF or TIFF, and 1 for any other image. Decodes nothing."""
    gathered = gather(source, limits or Limits())
    if isinstance(gathered, Image.Image):
        with _opened(gathered):
            return len(formats.page_frames(gathered))
    format_name = formats.format_of(gathered)
    with _decoding(gathered.label, format_name):
        if format_name == "PDF":
            from fastlook._media import pdf

            return pdf.count_pages(gathered)
        if format_name != "TIFF":
            return 1
        return len(formats.page_frames(formats.open_raster(gathered.data, format_name)))


def gather(source: ImageSource, limits: Limits) -> Encoded | Image.Image:
    """Brings a source into memory, undecoded."""
    if isinstance(source, Image.Image):
        return source
    return from_array(source, limits) if is_array(source) else read_encoded(source, limits)


def decode(source: Encoded | Image.Image, page: int | None, limits: Limits) -> Decoded:
    if isinstance(source, Image.Image):
        return _decode_opened(source, page, limits)
    format_name = formats.format_of(source)
    with _decoding(source.label, format_name):
        if format_name == "PDF":
            from fastlook._media import pdf

            return Decoded(*pdf.render(source, page or 1, limits), source.label)
        if format_name == "HEIC":
            check_page(page or 1, 1, source.label)
            return Decoded(normalize(heic.decode(source, limits)), 1, source.label)
        try:
            return _decode_raster(source, format_name, page, limits)
        except ValueError as error:  # editors write megabytes of history, which Pillow refuses
            if format_name != "PNG" or "MAX_TEXT" not in str(error):
                raise
        bare = Encoded(formats.without_png_text(source.data), source.label)
        return _decode_raster(bare, format_name, page, limits)


def _decode_raster(source: Encoded, format_name: str, page: int | None, limits: Limits) -> Decoded:
    image = formats.open_raster(source.data, format_name)
    pages = _turn_to(image, page or 1, source.label)
    check_pixels(*image.size, source.label, limits)
    formats.allocate(image)
    return Decoded(normalize(image), pages, source.label)


def warn_of_other_pages(label: str, pages: int) -> None:
    if pages > 1:
        rest = "page 2 is" if pages == 2 else f"pages 2 to {pages} are"
        warnings.warn(
            f"{label} has {pages} pages. Page 1 is used, and {rest} left out. "
            "Choose one with read_image(source, page=N).",
            FastlookWarning,
            stacklevel=3,
        )


def _decode_opened(image: Image.Image, page: int | None, limits: Limits) -> Decoded:
    """A caller's image is read at the frame where it stands, and is left there."""
    with _opened(image) as label:
        start = image.tell()
        # A loaded image may have outlived its file, and then has no other pages to offer.
        loaded = not getattr(image, "tile", None)
        pages = 1 if page is None and (start or loaded) else _turn_to(image, page or 1, label)
        try:
            check_pixels(*image.size, label, limits)
            result = normalize(image)
            return Decoded(result if image.tell() == start else result.copy(), pages, label)
        finally:
            if image.tell() != start:
                image.seek(start)


def _turn_to(image: Image.Image, page: int, label: str) -> int:
    """Seeks to a page, and returns the number of pages."""
    frames = formats.page_frames(image)
    check_page(page, len(frames), label)
    if image.tell() != frames[page - 1]:
        image.seek(frames[page - 1])
    return len(frames)


def _page_number(page: Any) -> int | None:
    if page is None:
        return None
    if isinstance(page, bool) or not hasattr(page, "__index__") or operator.index(page) < 1:
        raise InputError(f"page counts from 1, and cannot be {page!r}.", "page")
    return operator.index(page)


@contextmanager
def _opened(image: Image.Image) -> Iterator[str]:
    name = getattr(image, "filename", None)
    label = label_of(os.fsdecode(name)) if name else "The PIL image"
    with lock_for(image):
        if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
            raise InputError(f"{label} was closed before it was read. Call its load() first.", "images")
        with _decoding(label, image.format or "image"):
            yield label


@contextmanager
def _decoding(label: str, format_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"{label} has too many pixels for a {format_name}. Shrink it.", "images") from error
    except MemoryError as error:
        raise LimitError(f"{label} needs more memory than is free. Shrink it.", "images") from error
    except Exception as error:  # decoders report damage with errors of every type
        detail = ascii(" ".join(str(error).split())[:200] or type(error).__name__)[1:-1].rstrip(".")
        raise InputError(f"{label} is a cut-short or damaged {format_name} ({detail}).", "images") from error
