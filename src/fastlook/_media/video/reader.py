"""The one way in for clips, with recent ones kept decoded."""

import io
import os
import re
import stat
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from fastlook._errors import InputError, LimitError
from fastlook._limits import Limits
from fastlook._media import formats
from fastlook._media.arrays import is_array
from fastlook._media.cache import PictureReader
from fastlook._media.encoded import Encoded, is_url, label_of, read_encoded
from fastlook._media.video.clip import Clip, Deadline
from fastlook._media.video.stills import Animation, FrameList

_ANIMATIONS = ("GIF", "WebP", "PNG")
_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".webm", ".mkv", ".avi", ".flv", ".ogv", ".wmv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
)
_MOST_KEPT, _MOST_KEPT_BYTES = 32, 512 * 2**20
_HEAD_BYTES = 1024


class _Entry(NamedTuple):
    identity: object  # a file's bytes, which compare far quicker than they hash, or its path and status
    clip: Clip

    @property
    def cost(self) -> int:
        frames = self.clip.kept
        return len(self.identity) * isinstance(self.identity, bytes) + (frames.pixels.nbytes if frames else 0)  # type: ignore[arg-type]


class ClipReader:
    """Thread-safe. A chat sends its clips again with every turn. The latest is kept whatever its size."""

    def __init__(self, limits: Limits, pictures: PictureReader) -> None:
        self._limits, self._pictures = limits, pictures
        self._lock = threading.Lock()
        self._recent: list[_Entry] = []  # latest first

    def open(self, source: Any, rate: float = 1.0, deadline: Deadline | None = None) -> Clip:
        """`rate` is that of a list of frames."""
        source, deadline = source() if callable(source) else source, deadline or Deadline(self._limits)
        if isinstance(source, Clip):
            return source
        if isinstance(source, list | tuple) or (is_array(source) and source.ndim == 4):
            return FrameList(source, rate, self._pictures)
        if is_frame(source):
            raise InputError(
                "One picture is not a video. Give a list of frames, or the clip's file.", "videos"
            )
        held: Path | bytes
        if found := self._large_file(source):
            held, label, identity = found
        else:
            encoded = read_clip_bytes(source, self._limits)
            held, label, identity = encoded.data, encoded.label, encoded.data
        with self._lock:
            recent = list(self._recent)
        entry = next((each for each in recent if each.identity == identity), None)
        entry = entry or _Entry(identity, self._probe(held, label, deadline))
        with self._lock:  # another thread may have opened it meanwhile
            entry = next((each for each in self._recent if each.identity == entry.identity), entry)
            self._recent = [entry, *(each for each in self._recent if each is not entry)][:_MOST_KEPT]
        self.trim()
        return entry.clip

    def trim(self) -> None:
        """Call it once frames are decoded."""
        with self._lock:
            while len(self._recent) > 1 and sum(entry.cost for entry in self._recent) > _MOST_KEPT_BYTES:
                self._recent.pop()

    def clear(self) -> None:
        with self._lock:
            self._recent = []

    def _large_file(self, source: Any) -> tuple[Path, str, object] | None:
        """One that is read in place. A small one may be rewritten within one tick of its timestamps."""
        if not isinstance(source, str | os.PathLike):
            return None
        with suppress(OSError, ValueError, RuntimeError):  # a URL, or a fault that reading will explain
            path = Path(os.fsdecode(source)).expanduser().resolve()
            status, label = path.stat(), _reworded(label_of(os.fsdecode(source)))
            if stat.S_ISREG(status.st_mode) and 2**20 < status.st_size <= self._limits.max_video_bytes:
                with path.open("rb") as file:
                    if not formats.find_format(file.read(_HEAD_BYTES)):
                        return path, label, (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return None

    def _probe(self, held: Path | bytes, label: str, deadline: Deadline) -> Clip:
        if isinstance(held, bytes) and (kind := formats.find_format(held)):
            if kind not in _ANIMATIONS:
                raise InputError(f"{label} is a {kind}, not a video. Pass it as an image.", "videos")
            return Animation(Encoded(held, label), kind, self._limits, deadline)
        from fastlook._media.video.movie import Movie  # PyAV is slow to import, and pictures do without it

        # Opened by descriptor, a file has no name from which FFmpeg could guess its format.
        opener = partial(io.BytesIO, held) if isinstance(held, bytes) else partial(_open_nameless, held)
        return Movie(opener, label, self._limits, deadline)


def open_clip(source: Any, limits: Limits | None = None) -> Clip:
    """Checks a clip before there is a model. What it returns can be given to `videos`."""
    limits = limits or Limits()
    return ClipReader(limits, PictureReader(limits)).open(source)


def names_a_clip(source: str) -> bool:
    """By its suffix. Animations count as pictures."""
    name = (re.split(r"[?#]", source)[0] if is_url(source) else source).lower()
    return name.startswith("data:video/") or name.endswith(_SUFFIXES)


def is_frame(source: Any) -> bool:
    return isinstance(source, Image.Image) or (is_array(source) and source.ndim < 4)


def read_clip_bytes(source: Any, limits: Limits) -> Encoded:
    """As a picture's are read, under the limit for clips."""
    if not isinstance(source, bytes | bytearray | memoryview | str | os.PathLike) and not hasattr(
        source, "read"
    ):
        kind = type(source).__name__
        raise InputError(
            f"A video is a path, a URL, bytes, a binary file or a list of frames, not {kind}.", "videos"
        )
    try:
        encoded = read_encoded(source, replace(limits, max_image_bytes=limits.max_video_bytes))
    except InputError as error:
        kind_of_error = LimitError if isinstance(error, LimitError) else InputError
        raise kind_of_error(_reworded(str(error)), "videos") from error
    return replace(encoded, label=_reworded(encoded.label))


def _reworded(message: str) -> str:
    message = re.sub(r"max_image_bytes\.$", "max_video_bytes.", message)
    return re.sub("^Image", "Video", re.sub("^The image", "The video", message))


def _open_nameless(path: Path) -> io.BufferedReader:
    return io.BufferedReader(io.FileIO(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))))
