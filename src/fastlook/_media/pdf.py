"""Pages of a PDF, drawn by PDFium."""

import ctypes
import math
import re
import sys
import threading
import warnings
import weakref
from contextlib import closing

import pypdfium2 as pdfium
from PIL import Image
from pypdfium2 import raw

from fastlook._errors import FastlookWarning, InputError
from fastlook._limits import Limits, check_pixels
from fastlook._media.encoded import Encoded

_PIXELS_PER_POINT = 200 / 72
_LONGEST_SIDE = 4096
_BEYOND_LATIN = re.compile(r"[^\W\d\0-\u024f]")  # letters that PDFium's own fonts may lack
# PDFium is not thread-safe, even across documents. Objects are closed under the lock too, which the
# garbage collector may do on a thread that holds it.
_LOCK = threading.RLock()


class _Document(pdfium.PdfDocument):
    def get_formtype(self) -> int:
        """A page that was copied out of a form keeps its fields, though its new file declares no form."""
        return super().get_formtype() or raw.FORMTYPE_ACRO_FORM


class Pdf:
    def __init__(self, encoded: Encoded, limits: Limits) -> None:
        self._label, self._limits = encoded.label, limits
        with _LOCK:
            try:
                self._document = _Document(encoded.data)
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
            if _lacks_a_font(page):
                warnings.warn(
                    f"{self._label} has text that is left blank: its font is neither in the file nor on this "
                    "machine. Install a font for its script (for Chinese, Japanese and Korean on Debian or "
                    "Ubuntu, `apt install fonts-noto-cjk`) and start again, or save the PDF with its fonts.",
                    FastlookWarning,
                    stacklevel=2,
                )
            with closing(page.render(scale=scale)) as bitmap:
                return bitmap.to_pil().convert("RGB")


def _lacks_a_font(page: pdfium.PdfPage) -> bool:
    with closing(page.get_textpage()) as text:
        if not _BEYOND_LATIN.search(text.get_text_range()):
            return False
        for index in range(text.count_chars()):
            code = raw.FPDFText_GetUnicode(text, index)
            if not _BEYOND_LATIN.match(chr(min(code, sys.maxunicode))):
                continue
            run = raw.FPDFText_GetTextObject(text, index)
            font = raw.FPDFTextObj_GetFont(run)
            if not font or raw.FPDFFont_GetIsEmbedded(font) or raw.FPDFFont_GetGlyphPath(font, code, 12):
                continue
            # A Type 3 font draws its own glyphs and has no data, and a scan's text layer is not drawn.
            raw.FPDFFont_GetFontData(font, None, 0, size := ctypes.c_size_t())
            if size.value and raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE:
                return True
    return False


def _close(document: pdfium.PdfDocument) -> None:
    with _LOCK:
        document.close()
