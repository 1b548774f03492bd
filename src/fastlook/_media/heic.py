"""HEIC, decoded in a process of its own: one changed byte of metadata can crash pi-heif."""

import json
import os
import subprocess
import sys

from PIL import Image

from fastlook._limits import Limits
from fastlook._media.bounds import check_pixels
from fastlook._media.encoded import Encoded

_SECONDS = 120


def decode(encoded: Encoded, limits: Limits) -> Image.Image:
    """The primary image, upright, with its colour profile in `info`."""
    worker = subprocess.run(
        [sys.executable, "-P", "-m", "fastlook._media.heic_worker", str(limits.max_image_pixels)],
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
    return image
