"""An image that is opened once, and decoded a page at a time."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from PIL import Image

from fastlook._errors import InputError, LimitError
from fastlook._limits import Limits, check_pixels
from fastlook._media import formats
from fastlook._media.encoded import Encoded, label_of, lock_for
from fastlook._media.srgb import normalize


class _Decoder(Protocol):
    pages: int

    def read(self, index: int) -> Image.Image: ...


class Document:
    """Only a PDF or a TIFF has several pages. Opening decodes none. Thread-safe, and closed when dropped."""

    def __init__(self, source: Encoded | Image.Image, limits: Limits, *, every_frame: bool = True) -> None:
        """Without `every_frame`, a PIL image that was turned to a frame, or loaded, has that page alone."""
        self._source = source
        if isinstance(source, Image.Image):
            self.label, self._format = _label(source), source.format or "image"
        else:
            self.label, self._format = source.label, formats.format_of(source)
        with _decoding(self.label, self._format):
            self._decoder = self._open(source, limits, every_frame)
        self.pages = self._decoder.pages

    def read(self, page: int) -> Image.Image:
        """Upright RGB, which may be the caller's own object. `page` counts from 1."""
        if page > self.pages:
            count = f"{self.pages} page{'s' * (self.pages != 1)}"
            raise InputError(f"{self.label} has no page {page}: it has {count}.", "page")
        with _decoding(self.label, self._format):
            image = self._decoder.read(page - 1)
        if image is not self._source:
            image.info = {}  # what it said has been applied, and must not be again
        return image

    def _open(self, source: Encoded | Image.Image, limits: Limits, every_frame: bool) -> _Decoder:
        if isinstance(source, Image.Image):
            return _CallersImage(source, limits, every_frame)
        if self._format == "PDF":
            from fastlook._media.pdf import Pdf

            return Pdf(source, limits)
        if self._format == "HEIC":
            from fastlook._media.heic import Heic

            return Heic(source, limits)
        return (_Tiff if self._format == "TIFF" else _Still)(source, limits)


class _Still:
    pages = 1

    def __init__(self, source: Encoded, limits: Limits) -> None:
        self._source, self._limits = source, limits

    def read(self, index: int) -> Image.Image:
        data, format_name = self._source.data, formats.format_of(self._source)
        try:
            return self._decode(data, format_name)
        except ValueError as error:  # editors write megabytes of history, which Pillow refuses
            if format_name != "PNG" or "MAX_TEXT" not in str(error):
                raise
        return self._decode(formats.without_png_text(data), format_name)

    def _decode(self, data: bytes, format_name: str) -> Image.Image:
        image = formats.open_raster(data, format_name)
        check_pixels(*image.size, self._source.label, self._limits)
        return normalize(image)


class _Tiff:
    def __init__(self, source: Encoded, limits: Limits) -> None:
        self._label, self._limits = source.label, limits
        self._lock = threading.Lock()
        self._image = formats.open_raster(source.data, "TIFF")
        self._frames = formats.page_frames(self._image)
        self.pages = len(self._frames)

    def read(self, index: int) -> Image.Image:
        with self._lock:
            image = self._image
            formats.turn_to(image, self._frames[index])
            check_pixels(*image.size, self._label, self._limits)
            formats.allocate(image)
            result = normalize(image)
            return result.copy() if result is image else result


class _CallersImage:
    """It is left at the frame where it stands."""

    def __init__(self, image: Image.Image, limits: Limits, every_frame: bool) -> None:
        self._image, self._limits = image, limits
        with lock_for(image):
            unread = bool(getattr(image, "tile", None))
            if unread and getattr(image, "fp", None) is None:
                message = f"{_label(image)} was closed before it was read. Call its load() first."
                raise InputError(message, "images")
            # A loaded image may have outlived its file, and then has no other pages to offer.
            whole = every_frame or (unread and not image.tell())
            self._frames = formats.page_frames(image) if whole else [image.tell()]
        self.pages = len(self._frames)

    def read(self, index: int) -> Image.Image:
        with lock_for(image := self._image):
            start = image.tell()
            try:
                formats.turn_to(image, self._frames[index])
                check_pixels(*image.size, _label(image), self._limits)
                result = normalize(image)
                return result.copy() if result is image and self.pages > 1 else result
            finally:
                formats.turn_to(image, start)


def _label(image: Image.Image) -> str:
    name = getattr(image, "filename", None)
    return label_of(os.fsdecode(name)) if name else "The PIL image"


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
