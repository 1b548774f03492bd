"""Opens image files by their first bytes.

`PIL.Image.open` is not used: its choice of decoders and its size limit are globals of the host program.
"""

import io
import re
from collections.abc import Callable
from importlib import import_module

from PIL import ImageFile

from fastlook._errors import InputError
from fastlook._media.encoded import Encoded

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1....(....){0,5}avi[fs])",
    "HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "PDF": rb".{0,1024}%PDF-\d",
}
_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in _SIGNATURES.items()}
_OPENERS = {
    "JPEG": ("PIL.JpegImagePlugin", "JpegImageFile"),
    "PNG": ("PIL.PngImagePlugin", "PngImageFile"),
    "WebP": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "GIF": ("PIL.GifImagePlugin", "GifImageFile"),
    "BMP": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "TIFF": ("PIL.TiffImagePlugin", "TiffImageFile"),
    "AVIF": ("PIL.AvifImagePlugin", "AvifImageFile"),
}
_LOOKALIKES = {
    "an SVG drawing": rb"(?is).{0,4}\s*(<\?xml.{0,500})?<svg",
    "a web page": rb"(?is).{0,4}\s*<(!doctype html|html|head|body)",
    "a Git LFS pointer": rb"version https://git-lfs",
    "a JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "a Photoshop file": rb"8BPS",
    "a video": rb"(?s)....ftyp|\x1a\x45\xdf\xa3",
    "base64 text without its data: prefix": rb"/9j/|iVBORw0KGgo",
}
_HIERARCHICAL = (0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF)


def find_format(data: bytes) -> str | None:
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(data)), None)


def format_of(encoded: Encoded) -> str:
    if name := find_format(encoded.data):
        return name
    head = encoded.data[:1024]
    kind = next((kind for kind, pattern in _LOOKALIKES.items() if re.match(pattern, head)), None)
    cause = f"is {kind}, not an image that can be read" if kind else "is not an image in a known format"
    hint = " Pass a clip as a video." if kind == "a video" else ""
    raise InputError(f"{encoded.label} {cause}. These work: {', '.join(_SIGNATURES)}.{hint}", "images")


def open_raster(data: bytes, format_name: str) -> ImageFile.ImageFile:
    """Reads the header alone."""
    module, name = _OPENERS[format_name]
    opener: Callable[[io.BytesIO], ImageFile.ImageFile] = getattr(import_module(module), name)
    return opener(io.BytesIO(data))


def unsupported_feature(data: bytes, format_name: str, complaint: str) -> str | None:
    """Why a file that its decoder refused may be sound. `complaint` is what the decoder said."""
    if format_name == "TIFF":
        return _unsupported_tiff(data, complaint)
    if format_name == "JPEG" and _jpeg_process(data) in _HIERARCHICAL:
        return "hierarchical coding"
    if format_name == "HEIC" and (
        codec := re.search(rb"infe\x02.{7}(vvc1|avc1|j2k1|jpeg|unci)", data, re.DOTALL)
    ):
        return None if b"hvc1" in data[: codec.end() + 4096] else f"coded as {codec[1].decode()}"
    return complaint if re.search("(?i)unsupported|cannot handle|not implemented", complaint) else None


def _unsupported_tiff(data: bytes, complaint: str) -> str | None:
    if data.startswith(b"MM\0+"):
        return "a big-endian BigTIFF"
    if complaint in ("unknown pixel mode", "Invalid value for samples per pixel"):
        return "its number or type of samples, such as colour in floating point"
    if complaint.isdecimal():  # the key that Pillow's table lacks
        return f"compression {complaint}"
    # Pillow knows of WebP compression, but its libtiff is built without it.
    return "WebP compression" if re.search(rb"(?s)RIFF....WEBPVP8", data) else None


def _jpeg_process(data: bytes) -> int | None:
    """The marker of the frame header."""
    place = 2
    while place + 1 < len(data) and data[place] == 0xFF:
        if 0xC0 <= (marker := data[place + 1]) <= 0xCF and marker not in (0xC4, 0xCC):
            return marker
        place += 2 + int.from_bytes(data[place + 2 : place + 4])
    return None
