"""An image that is opened once, and decoded a page at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from PIL import Image

from fastlook._errors import FastlookWarning, InputError, LimitError
from fastlook._limits import Limits
from fastlook._media import formats, raster
from fastlook._media.encoded import Encoded


class _Decoder(Protocol):
    pages: int

    def read(self, index: int) -> Image.Image: ...


class Document:
    """Only a PDF or a TIFF has several pages. Opening decodes none. Thread-safe, and closed when dropped."""

    def __init__(self, source: Encoded | Image.Image, limits: Limits, *, every_frame: bool = True) -> None:
        """Without `every_frame`, a PIL image that was turned to a frame, or loaded, has that page alone."""
        self._source = source
        if isinstance(source, Image.Image):
            self.label, self._format = raster.label_of_image(source), source.format or "image"
        else:
            self.label, self._format = source.label, formats.format_of(source)
        with self._explaining():
            self._decoder = self._open(source, limits, every_frame)
        self.pages = self._decoder.pages

    def read(self, page: int) -> Image.Image:
        """Upright RGB, which may be the caller's own object. `page` counts from 1."""
        if page > self.pages:
            count = f"{self.pages} page{'s' * (self.pages != 1)}"
            raise InputError(f"{self.label} has no page {page}: it has {count}.", "page")
        with self._explaining():
            image = self._decoder.read(page - 1)
        if image is not self._source:
            image.info = {}  # what it said has been applied, and must not be again
        return image

    def _open(self, source: Encoded | Image.Image, limits: Limits, every_frame: bool) -> _Decoder:
        if isinstance(source, Image.Image):
            return raster.CallersImage(source, limits, every_frame)
        if self._format == "PDF":
            from fastlook._media.pdf import Pdf

            return Pdf(source, limits)
        if self._format == "HEIC":
            from fastlook._media.heic import Heic

            return Heic(source, limits)
        return (raster.Tiff if self._format == "TIFF" else raster.Still)(source, limits)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        label, kind = self.label, self._format
        try:
            yield
        except (InputError, FastlookWarning):
            raise
        except Image.DecompressionBombError as error:
            raise LimitError(f"{label} has too many pixels for a {kind}. Shrink it.", "images") from error
        except MemoryError as error:
            raise LimitError(f"{label} needs more memory than is free. Shrink it.", "images") from error
        except Exception as error:  # decoders report damage with errors of every type
            detail = ascii(" ".join(str(error).split())[:200] or type(error).__name__)[1:-1].rstrip(".")
            data = self._source.data if isinstance(self._source, Encoded) else b""
            if feature := formats.unsupported_feature(data, kind, detail):
                message = f"{label} is a kind of {kind} that is not supported ({feature}). Save it as a PNG."
                raise InputError(message, "images") from error
            raise InputError(f"{label} is a cut-short or damaged {kind} ({detail}).", "images") from error
