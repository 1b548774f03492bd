"""The formats that Pillow decodes, and the kinds of them that it would misread."""

import os
import re
import threading
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from fastlook._errors import InputError
from fastlook._limits import Limits, check_pixels
from fastlook._media import formats
from fastlook._media.cicp import read_cicp
from fastlook._media.depth import deep_colour
from fastlook._media.encoded import Encoded, label_of, lock_for
from fastlook._media.jpeg import with_end_marker
from fastlook._media.srgb import load, normalize, shown_size

_NEW_SUBFILE_TYPE, _WIDTH, _HEIGHT, _BITS_PER_SAMPLE = 254, 256, 257, 258
_THUMBNAIL_OR_MASK = 0b101
_DEEP_COLOUR = re.compile(
    r"(RGB[AX]?|[RGBA]);16([BLN])"
)  # Pillow's raw modes, of which it keeps the high byte


class Still:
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
            mended = _without_png_text(data)
        except OSError:
            if format_name != "JPEG" or not (mended := with_end_marker(data)):
                raise
        return self._decode(mended, format_name)

    def _decode(self, data: bytes, format_name: str) -> Image.Image:
        return _decode(formats.open_raster(data, format_name), data, self._source.label, self._limits)


class Tiff:
    def __init__(self, source: Encoded, limits: Limits) -> None:
        self._source, self._limits = source, limits
        self._lock = threading.Lock()
        self._image = formats.open_raster(source.data, "TIFF")
        self._frames = _page_frames(self._image)
        self.pages = len(self._frames)

    def read(self, index: int) -> Image.Image:
        with self._lock:
            _turn_to(self._image, self._frames[index])
            if not self._image.tile:  # it was the last to be read
                self._image = _reopened(self._image, self._source.data)
            result = _decode(self._image, self._source.data, self._source.label, self._limits)
            return result.copy() if result is self._image else result


class CallersImage:
    """It is left at the frame where it stands."""

    def __init__(self, image: Image.Image, limits: Limits, every_frame: bool) -> None:
        self._image, self._limits = image, limits
        with lock_for(image):
            unread = bool(getattr(image, "tile", None))
            if unread and getattr(image, "fp", None) is None:
                message = f"{label_of_image(image)} was closed before it was read. Call its load() first."
                raise InputError(message, "images")
            # A loaded image may have outlived its file, and then has no other pages to offer.
            whole = every_frame or (unread and not image.tell())
            self._frames = _page_frames(image) if whole else [image.tell()]
        self.pages = len(self._frames)

    def read(self, index: int) -> Image.Image:
        with lock_for(image := self._image):
            start = image.tell()
            try:
                _turn_to(image, self._frames[index])
                if data := _file_if_needed(image):
                    return _decode(_reopened(image, data), data, label_of_image(image), self._limits)
                check_pixels(*shown_size(image), label_of_image(image), self._limits)
                result = normalize(image)
                return result.copy() if result is image and self.pages > 1 else result
            finally:
                _turn_to(image, start)


def label_of_image(image: Image.Image) -> str:
    name = getattr(image, "filename", None)
    return label_of(os.fsdecode(name)) if name else "The PIL image"


def _decode(image: ImageFile.ImageFile, data: bytes, label: str, limits: Limits) -> Image.Image:
    """`image` is an unread frame of the file `data`."""
    check_pixels(*shown_size(image), label, limits)
    _prepare(image)
    if _has_deep_colour(image) and "transparency" not in image.info:
        load(image)
        if max(high for _, high in image.getextrema()[:3]) < 64:  # type: ignore[misc]
            _add_low_bytes(image, _reopened(image, data))
    return normalize(image, read_cicp(data, image.format))


def _prepare(image: ImageFile.ImageFile) -> None:
    if (tags := getattr(image, "tag_v2", None)) is not None:
        # Pillow applies its global size limit to a TIFF only if it has to allocate the pixels itself.
        image.im = Image.new(image.mode, (tags[_WIDTH], tags[_HEIGHT])).im
        image.tile = [_with_raw_mode(tile, _true_raw_mode(tile, tags)) for tile in image.tile]


def _true_raw_mode(tile: Any, tags: Any) -> str:
    mode = _raw_mode(tile)
    if tile.codec_name == "libtiff":  # which has put the bytes in this machine's order
        return re.sub(r"^([IF];\d\d)B(?=[SF]$)", r"\1N", mode)
    if len(mode) == 1 and mode in "RGBA" and tags[_BITS_PER_SAMPLE][0] == 16:  # one plane for each channel
        return f"{mode};16{'B' if tags.prefix == b'MM' else 'L'}"
    return mode


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    return image.format in ("PNG", "TIFF") and bool(_DEEP_COLOUR.fullmatch(_raw_mode(image.tile[0])))


def _add_low_bytes(image: Image.Image, again: ImageFile.ImageFile) -> None:
    """10 or 12 bits lie mostly in the low byte, which Pillow gives if it is told the other byte order."""
    _prepare(again)
    other = {"B": "L", "L": "B", "N": "B"}
    again.tile = [
        _with_raw_mode(tile, _raw_mode(tile)[:-1] + other[_raw_mode(tile)[-1]]) for tile in again.tile
    ]
    load(again)
    image.paste(Image.fromarray(deep_colour(np.asarray(image).astype(np.uint16) << 8 | np.asarray(again))))


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))


def _file_if_needed(image: Any) -> bytes | None:
    """The bytes behind a caller's unread image, where Pillow alone may misread them."""
    if image.format not in ("AVIF", "PNG", "TIFF") or not getattr(image, "tile", None):
        return None
    tags = getattr(image, "tag_v2", None)
    deep = max(tags.get(_BITS_PER_SAMPLE, [1])) > 8 if tags is not None else _has_deep_colour(image)
    if not deep and image.format != "AVIF":
        return None
    image.fp.seek(0)
    return image.fp.read()


def _reopened(image: Image.Image, data: bytes) -> ImageFile.ImageFile:
    fresh = formats.open_raster(data, str(image.format))
    _turn_to(fresh, image.tell())
    return fresh


def _without_png_text(data: bytes) -> bytes:
    kept, start = bytearray(data[:8]), 8
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4], "big")
        if data[start + 4 : start + 8] not in (b"tEXt", b"zTXt", b"iTXt"):
            kept += data[start:end]
        start = end
    return bytes(kept)


def _page_frames(image: Image.Image) -> list[int]:
    """The frames that are pages. Only a TIFF has several, and its thumbnails and masks do not count."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return [image.tell()]
    from PIL.TiffImagePlugin import TiffImageFile

    assert isinstance(image, TiffImageFile)
    start, frames = image.tell(), []
    for frame in range(image.n_frames):
        image.seek(frame)
        if not image.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
            frames.append(frame)
    _turn_to(image, start)
    return frames or [0]


def _turn_to(image: Image.Image, frame: int) -> None:
    if image.tell() != frame:
        image.seek(frame)
