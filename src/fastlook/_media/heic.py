"""HEIC, decoded in a process of its own: one changed byte of metadata can crash pi-heif."""

import json
import os
import subprocess
import sys

from PIL import Image

from fastlook._limits import Limits, check_pixels
from fastlook._media.encoded import Encoded

_SECONDS = 120


class Heic:
    pages = 1

    def __init__(self, encoded: Encoded, limits: Limits) -> None:
        self._encoded, self._limits = encoded, limits

    def read(self, index: int) -> Image.Image:
        from fastlook._media.cicp import Cicp  # not at the top, since the worker needs no NumPy
        from fastlook._media.srgb import normalize

        image, cicp = _decode(self._encoded, self._limits)
        return normalize(image, Cicp(*cicp))


def _decode(encoded: Encoded, limits: Limits) -> tuple[Image.Image, list[int]]:
    """The primary image, upright and with its colour profile in `info`, and its primaries and transfer."""
    worker = subprocess.run(
        [sys.executable, "-P", "-m", "fastlook._media.heic", str(limits.max_image_pixels)],
        input=encoded.data,
        capture_output=True,
        timeout=_SECONDS,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if worker.returncode:
        said = worker.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(said or "its decoder crashed")
    start = worker.stdout.index(b"\n") + 1
    header, body = json.loads(worker.stdout[:start]), memoryview(worker.stdout)[start:]
    width, height = header["size"]
    check_pixels(width, height, encoded.label, limits)
    image = Image.frombytes(header["mode"], (width, height), body[header["profile_bytes"] :])
    image.info["icc_profile"] = bytes(body[: header["profile_bytes"]])
    return image, header["cicp"]


def _work() -> None:
    """From a file on stdin to stdout: a line of JSON, the colour profile, then the pixels."""
    import pi_heif

    max_pixels, output = int(sys.argv[1]), sys.stdout.buffer
    image = pi_heif.open_heif(sys.stdin.buffer.read(), convert_hdr_to_8bit=True)
    # libheif turns the pixels upright itself, and may find another size while it decodes.
    pixels = image.data if image.size[0] * image.size[1] <= max_pixels else b""
    profile = image.info.get("icc_profile") or b""
    stated = image.info.get("nclx_profile") or {}
    cicp = [stated.get(key, 1) for key in ("color_primaries", "transfer_characteristics")]
    header = {"size": image.size, "mode": image.mode, "profile_bytes": len(profile), "cicp": cicp}
    output.write(json.dumps(header).encode() + b"\n" + profile)
    output.write(pixels)


if __name__ == "__main__":
    try:
        _work()
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
