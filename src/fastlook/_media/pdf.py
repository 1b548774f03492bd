"""Pages of a PDF, drawn by PDFium."""

import math
import threading
import weakref
from contextlib import closing

import pypdfium2 as pdfium
from PIL import Image

from fastlook._errors import InputError
from fastlook._limits import Limits, check_pixels
from fastlook._media.encoded import Encoded

_PIXELS_PER_POINT = 200 / 72
_LONGEST_SIDE = 4096
# PDFium is not thread-safe, even across documents. Objects are closed under the lock too, which the
# garbage collector may do on a thread that holds it.
_LOCK = threading.RLock()


class Pdf:
    def __init__(self, encoded: Encoded, limits: Limits) -> None:
        self._label, self._limits = encoded.label, limits
        with _LOCK:
            try:
                self._document = pdfium.PdfDocument(encoded.data)
            except pdfium.PdfiumError as error:
                if "password" in str(error).lower():
                    message = f"{encoded.label} is a PDF that needs a password. Save a copy without one."
                    raise InputError(message, "images") from error
                raise
            weakref.finalize(self, _close, self._document)
            self._document.init_forms()  # or what was typed into a form is not drawn
            self.pages = len(self._document)

    def read(self, index: int) -> Image.Image:
        """The page on white."""
        with _LOCK, closing(self._document[index]) as page:
            width, height = page.get_size()
            # PDFium rounds sizes up, so 2200.0000001 pixels would become 2201.
            scale = min(_PIXELS_PER_POINT, _LONGEST_SIDE / max(width, height)) * (1 - 1e-9)
            check_pixels(math.ceil(width * scale), math.ceil(height * scale), self._label, self._limits)
            with closing(page.render(scale=scale)) as bitmap:
                return bitmap.to_pil().convert("RGB")


def _close(document: pdfium.PdfDocument) -> None:
    with _LOCK:
        document.close()
