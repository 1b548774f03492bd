"""Pages of a PDF, drawn by PDFium."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pypdfium2 as pdfium
from PIL import Image

from fastlook._errors import InputError
from fastlook._limits import Limits
from fastlook._media.bounds import check_page, check_pixels
from fastlook._media.encoded import Encoded

_PIXELS_PER_POINT = 200 / 72
_LONGEST_SIDE = 4096
# PDFium is not thread-safe, even across documents. Objects are closed under the lock too.
_LOCK = threading.Lock()


def count_pages(encoded: Encoded) -> int:
    with _document(encoded) as document:
        return len(document)


def render(encoded: Encoded, page: int, limits: Limits) -> tuple[Image.Image, int]:
    """One page on white, and the number of pages."""
    with _document(encoded) as document:
        check_page(page, len(document), encoded.label)
        document.init_forms()  # or what was typed into a form is not drawn
        sheet = document[page - 1]
        width, height = sheet.get_size()
        # PDFium rounds sizes up, so 2200.0000001 pixels would become 2201.
        scale = min(_PIXELS_PER_POINT, _LONGEST_SIDE / max(width, height)) * (1 - 1e-9)
        check_pixels(math.ceil(width * scale), math.ceil(height * scale), encoded.label, limits)
        bitmap = sheet.render(scale=scale)
        try:
            return bitmap.to_pil().convert("RGB"), len(document)
        finally:
            bitmap.close()


@contextmanager
def _document(encoded: Encoded) -> Iterator[pdfium.PdfDocument]:
    with _LOCK:
        try:
            document = pdfium.PdfDocument(encoded.data)
        except pdfium.PdfiumError as error:
            if "password" in str(error).lower():
                message = f"{encoded.label} is a PDF that needs a password. Save a copy without one."
                raise InputError(message, "images") from error
            raise
        try:
            yield document
        finally:
            document.close()
