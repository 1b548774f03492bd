"""Reads the pages of PDFs and TIFFs, opening a file once for all of them."""

import multiprocessing
import pickle
import queue
import signal
import socket
import threading
import warnings
import weakref
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fastlook._errors import FastlookWarning, InputError
from fastlook._limits import Limits
from fastlook._media.cache import PictureReader
from fastlook._media.document import Document
from fastlook._media.picture import Picture
from fastlook._media.reader import open_document


class PageReader:
    """Thread-safe."""

    def __init__(self, limits: Limits) -> None:
        self._pictures, self._lock = PictureReader(limits), threading.Lock()
        # A file's pages come together. On Ray they span several calls, of which two run at once.
        self._open = lru_cache(maxsize=2)(partial(open_document, limits=limits))

    def read(self, source: str | bytes, page: int) -> Picture:
        with self._lock:
            document: Document = self._open(source)
        return self._pictures.read(document.read(page))


class PageProcesses:
    """`PageReader` in several processes. PDFium draws one page at a time in each, and a GPU reads faster."""

    def __init__(self, limits: Limits, count: int) -> None:
        self._limits = limits
        self._idle = queue.SimpleQueue[_Process | None]()
        for _ in range(count):
            self._idle.put(None)  # started when it is first needed

    def read(self, source: str | bytes, page: int) -> Picture:
        process = self._idle.get()
        try:
            process = process or _Process(self._limits)
            return process.read(source, page)
        except (EOFError, ConnectionError):
            process = None
            raise InputError(f"The process that drew page {page} died. The page may be damaged.") from None
        finally:
            self._idle.put(process)


class _Process:
    """It ends when its socket closes, so even a kill of this process leaves none behind."""

    def __init__(self, limits: Limits) -> None:
        self._socket, theirs = socket.socketpair()
        weakref.finalize(self, self._socket.close)
        with theirs:
            spawning = multiprocessing.get_context("spawn")
            spawning.Process(target=_serve, args=(theirs, limits), daemon=True).start()

    def read(self, source: str | bytes, page: int) -> Picture:
        _send(self._socket, (source, page))
        outcome, notes = _receive(self._socket)
        if not isinstance(outcome, InputError):
            shape, digest = outcome
            outcome = Picture(_filled(self._socket, np.empty(shape, np.uint8)), digest)
        for note in notes:
            warnings.warn(note, FastlookWarning, stacklevel=1)
        if isinstance(outcome, InputError):
            raise outcome
        return outcome


def _serve(parent: socket.socket, limits: Limits) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    reader = PageReader(limits)
    try:
        while True:
            source, page = _receive(parent)
            with warnings.catch_warnings(record=True) as caught:
                try:
                    picture = reader.read(source, page)
                except InputError as error:
                    _send(parent, (error, []))
                    continue
            notes = [str(each.message) for each in caught if each.category is FastlookWarning]
            _send(parent, ((picture.pixels.shape, picture.digest), notes))
            parent.sendall(picture.pixels.data)
    except (EOFError, ConnectionError):
        return


def _send(peer: socket.socket, value: Any) -> None:
    data = pickle.dumps(value)
    peer.sendall(len(data).to_bytes(8) + data)


def _receive(peer: socket.socket) -> Any:
    size = int.from_bytes(_filled(peer, bytearray(8)))
    return pickle.loads(_filled(peer, bytearray(size)))


def _filled(peer: socket.socket, buffer: Any) -> Any:
    """In one call. A pipe gives a page in a hundred, and after each this thread would wait for the GIL."""
    rest = memoryview(buffer).cast("B")
    while rest:
        if not (count := peer.recv_into(rest, flags=socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return buffer
