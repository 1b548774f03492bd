"""Opens image files by their first bytes.

`PIL.Image.open` is not used: its choice of decoders and its size limit are globals of the host program.
"""

import io
import re
from collections.abc import Callable
from importlib import import_module

from PIL import Image, ImageFile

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
    "a video": rb"(?s)....ftyp|\x1a\x45\xdf\xa3",
    "base64 text without its data: prefix": rb"/9j/|iVBORw0KGgo",
}


def format_of(encoded: Encoded) -> str:
    for name, pattern in _PATTERNS.items():
        if pattern.match(encoded.data):
            return name
    head = encoded.data[:1024]
    kind = next((kind for kind, pattern in _LOOKALIKES.items() if re.match(pattern, head)), None)
    cause = f"is {kind}, not an image that can be read" if kind else "is not an image in a known format"
    raise InputError(f"{encoded.label} {cause}. These work: {', '.join(_SIGNATURES)}.", "images")


def open_raster(data: bytes, format_name: str) -> ImageFile.ImageFile:
    """Reads the header alone."""
    module, name = _OPENERS[format_name]
    opener: Callable[[io.BytesIO], ImageFile.ImageFile] = getattr(import_module(module), name)
    return opener(io.BytesIO(data))


def without_png_text(data: bytes) -> bytes:
    kept, start = bytearray(data[:8]), 8
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4], "big")
        if data[start + 4 : start + 8] not in (b"tEXt", b"zTXt", b"iTXt"):
            kept += data[start:end]
        start = end
    return bytes(kept)


def page_frames(image: Image.Image) -> list[int]:
    """The frames that are pages. Only a TIFF has several, and its thumbnails and masks do not count."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return [image.tell()]
    from PIL.TiffImagePlugin import TiffImageFile

    assert isinstance(image, TiffImageFile)
    new_subfile_type, thumbnail_or_mask = 254, 0b101
    start, frames = image.tell(), []
    for frame in range(image.n_frames):
        image.seek(frame)
        if not image.tag_v2.get(new_subfile_type, 0) & thumbnail_or_mask:
            frames.append(frame)
    turn_to(image, start)
    return frames or [0]


def turn_to(image: Image.Image, frame: int) -> None:
    if image.tell() != frame:
        image.seek(frame)


def allocate(image: Image.Image) -> None:
    """Pillow applies its global size limit to a TIFF only if it has to allocate the pixels itself."""
    tags = getattr(image, "tag_v2", None)
    if tags is not None and getattr(image, "tile", None):
        width, height = 256, 257
        image.im = Image.new(image.mode, (tags[width], tags[height])).im
