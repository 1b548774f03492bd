"""HDR and wide colour that a file states by number, as video does (ITU-T H.273), and not by a profile."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_PQ, _HLG = 16, 18
_PAPER_WHITE = 203  # nits, from ITU-R BT.2408
_KNEE = 0.75  # light above this share of paper white is compressed, to make room for highlights
_STRIP_PIXELS = 2**17
_STEPS = 2**14
_TO_SRGB = {  # in linear light, from BT.2020's primaries and from Display P3's
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
}
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)

Light = NDArray[np.float32]


class Cicp(NamedTuple):
    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def is_srgb(self) -> bool:
        return not self.is_hdr and self.primaries not in _TO_SRGB


def read_cicp(data: bytes, format_name: str | None) -> Cicp | None:
    with suppress(LookupError, struct.error):  # most files state none
        if format_name == "AVIF":
            return _of_primary_item(memoryview(data))
        if format_name == "PNG" and (place := data.find(b"\0\0\0\4cICP", 0, data.find(b"IDAT"))) > 0:
            return Cicp(data[place + 8], data[place + 9])
    return None


def to_srgb(image: Image.Image, cicp: Cicp) -> Image.Image:
    """Paper white stays white, or gives way a little to the picture's brightest highlight."""
    pixels = np.array(image.convert("RGB"))
    curve = _linear(np.linspace(0, 1, 256), cicp.transfer).astype(np.float32)
    matrix = np.array(_TO_SRGB.get(cicp.primaries, np.eye(3)), np.float32).T

    def light(values: NDArray[np.uint8]) -> Light:
        linear = curve[values]
        if cicp.transfer == _HLG:  # as a display of 1,000 nits shows the scene
            linear *= 1000 / _PAPER_WHITE * (linear @ _LUMINANCE)[..., None] ** 0.2
        return (linear @ matrix).clip(0)

    peak = float(light(np.full(3, pixels.max())).max()) if cicp.is_hdr else 1
    shares = np.linspace(0, 1, _STEPS + 1)
    encoded = np.where(shares < 0.0031308, 12.92 * shares, 1.055 * shares ** (1 / 2.4) - 0.055)
    levels = np.rint(255 * encoded).astype(np.uint8)
    for strip in np.array_split(pixels, pixels.size // (3 * _STRIP_PIXELS) + 1):
        shown = _compressed(light(strip), peak) if peak > 1 else light(strip)
        strip[:] = levels[(shown.clip(max=1) * _STEPS + 0.5).astype(np.uint16)]
    return Image.fromarray(pixels)


def _linear(signal: NDArray[np.float64], transfer: int) -> NDArray[np.float64]:
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        share = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
        return share * 10_000 / _PAPER_WHITE
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _compressed(light: Light, peak: float) -> Light:
    """Reinhard's curve above the knee, which takes `peak` to 1. All channels scale alike, to keep the hue."""
    top = np.maximum(np.maximum(light[..., :1], light[..., 1:2]), light[..., 2:]).clip(_KNEE)
    over, most = (top - _KNEE) / (1 - _KNEE), (peak - _KNEE) / (1 - _KNEE)
    return light * ((_KNEE + (1 - _KNEE) * over * (1 + over / most**2) / (1 + over)) / top)


def _of_primary_item(file: memoryview) -> Cicp | None:
    """Pillow does not tell. A gain map or a thumbnail in the same file states its own colours."""
    meta = dict(_boxes(next((body for kind, body in _boxes(file) if kind == b"meta"), file[:0])[4:]))
    primary, groups = int.from_bytes(meta[b"pitm"][4:]), dict(_boxes(meta[b"iprp"]))
    properties, links = list(_boxes(groups[b"ipco"])), groups[b"ipma"]
    id_bytes, link_bytes, place = 4 if links[0] else 2, 1 + (links[3] & 1), 8
    while int.from_bytes(links[place : place + id_bytes]) != primary:
        place += id_bytes + 1 + links[place + id_bytes] * link_bytes
    numbers = struct.unpack_from(
        f">{links[place + id_bytes]}{'BH'[link_bytes - 1]}", links, place + id_bytes + 1
    )
    for number in numbers:
        kind, body = properties[number % 2 ** (8 * link_bytes - 1) - 1]  # the top bit is a flag
        if kind == b"colr" and body[:4] == b"nclx":
            return Cicp(*struct.unpack_from(">2H", body, 4))
    return None


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        size, kind = struct.unpack_from(">I4s", data)
        start, size = (16, int.from_bytes(data[8:16])) if size == 1 else (8, size or len(data))
        yield kind, data[start:size]
        data = data[max(size, start) :]
