"""Small pictures whose right result is known."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

FIXTURES = Path(__file__).parent / "fixtures"


def upright():
    """48 by 32 in six flat colours, so that every turn and flip differs and compression changes little."""
    colours = [[(200, 40, 40), (40, 200, 40), (40, 40, 200)], [(230, 230, 230), (20, 20, 20), (200, 200, 40)]]
    return np.array(colours, np.uint8).repeat(16, axis=0).repeat(16, axis=1)


def as_stored(pixels, orientation):
    """What a camera writes with this EXIF orientation, from the standard's table of where row 0 lies."""
    turned = pixels.swapaxes(0, 1)
    stored = [pixels, pixels[:, ::-1], pixels[::-1, ::-1], pixels[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    return Image.fromarray(np.ascontiguousarray(stored[orientation - 1]))


def exif_of(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif.tobytes()


def encode(image, format, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def distance(image, expected):
    pixels = np.asarray(image)
    assert pixels.dtype == np.uint8
    assert pixels.shape == np.shape(expected)
    return np.abs(pixels.astype(int) - np.asarray(expected)).mean()


def png(width, height, bits, colour_type, rows, transparency=None):
    """Written by hand, for the depths and sizes that Pillow will not write."""
    chunks = [
        (b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)),
        *([(b"tRNS", transparency)] if transparency else []),
        (b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))),
        (b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks
    )


def pages(format, levels=(30, 120, 220), **options):
    """A document of flat grey pages."""
    first, *rest = (Image.new("RGB", (72, 36), (level,) * 3) for level in levels)
    return encode(first, format, save_all=True, append_images=rest, **options)


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    return srgb_profile().replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
