"""Pictures for the engine, with recent files kept decoded."""

import hashlib
import threading
from collections import OrderedDict
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastlook._limits import Limits
from fastlook._media.document import Document
from fastlook._media.encoded import Encoded
from fastlook._media.jpeg import decode_plain_jpeg
from fastlook._media.picture import Picture
from fastlook._media.reader import ImageSource, gather, warn_of_other_pages

_ENTRY_BYTES = 1024  # bookkeeping, which bounds the number of tiny images
_STRIP_PIXELS = 2**15
_MOST_COMPARED = 8  # comparing a file with the latest is far quicker than hashing it


class _Entry(NamedTuple):
    picture: Picture
    file: bytes
    pages: int

    @property
    def cost(self) -> int:
        return self.picture.pixels.nbytes + len(self.file) + _ENTRY_BYTES


class PictureReader:
    """Thread-safe. A chat sends its images again with every turn, so files are remembered by content."""

    def __init__(self, limits: Limits, capacity_bytes: int = 128 * 2**20) -> None:
        self._limits = limits
        self._capacity = capacity_bytes
        self._lock = threading.Lock()
        self._recent: OrderedDict[bytes, _Entry] = OrderedDict()
        self._bytes = 0

    def read(self, source: ImageSource | Picture) -> Picture:
        if isinstance(source, Picture):
            return source
        gathered = gather(source, self._limits)
        if isinstance(gathered, Encoded):
            return self._read_encoded(gathered)
        document = Document(gathered, self._limits, every_frame=False)
        image = document.read(1)
        warn_of_other_pages(document.label, document.pages)
        pixels = _pixels(image)
        return Picture(pixels, _digest(b"pixels %d %d " % image.size, pixels.data))

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self._bytes = 0

    def _read_encoded(self, encoded: Encoded) -> Picture:
        digest = self._digest_of(encoded.data)
        with self._lock:
            entry = self._recent.get(digest)
            if entry is not None:
                self._recent.move_to_end(digest)
        if entry is None:
            pixels, pages = decode_plain_jpeg(encoded, self._limits), 1
            if pixels is None:
                document = Document(encoded, self._limits)
                pixels, pages = _pixels(document.read(1)), document.pages
            entry = _Entry(Picture(pixels, digest), encoded.data, pages)
            self._remember(entry)
        warn_of_other_pages(encoded.label, entry.pages)
        return entry.picture

    def _digest_of(self, file: bytes) -> bytes:
        with self._lock:
            latest = list(islice(reversed(self._recent.values()), _MOST_COMPARED))
        return next((entry.picture.digest for entry in latest if entry.file == file), None) or _digest(
            b"file ", file
        )

    def _remember(self, entry: _Entry) -> None:
        with self._lock:
            if entry.picture.digest in self._recent or entry.cost > self._capacity:
                return
            self._recent[entry.picture.digest] = entry
            self._bytes += entry.cost
            while self._bytes > self._capacity:
                self._bytes -= self._recent.popitem(last=False)[1].cost


def _pixels(image: Image.Image) -> NDArray[np.uint8]:
    """In strips that stay in the CPU's cache. `np.asarray` makes two whole copies, and holds the GIL."""
    width, height = image.size
    pixels = np.empty((height, width, 3), np.uint8)
    step = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, step):
        strip = pixels[top : top + step]
        strip.data.cast("B")[:] = image.crop((0, top, width, top + len(strip))).tobytes()
    return pixels


def _digest(kind: bytes, content: bytes | memoryview) -> bytes:
    """`kind` keeps a file's bytes from passing for another image's pixels."""
    digest = hashlib.sha256(kind)
    digest.update(content)
    return digest.digest()
