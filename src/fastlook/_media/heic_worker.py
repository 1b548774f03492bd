"""Decodes one HEIC file from stdin to stdout: a line of JSON, the colour profile, then the pixels."""

import json
import sys

import pi_heif


def main() -> None:
    max_pixels, output = int(sys.argv[1]), sys.stdout.buffer
    image = pi_heif.open_heif(sys.stdin.buffer.read(), convert_hdr_to_8bit=True)
    # libheif turns the pixels upright itself, and may find another size while it decodes.
    pixels = image.data if image.size[0] * image.size[1] <= max_pixels else b""
    profile = image.info.get("icc_profile") or b""
    header = {"size": image.size, "mode": image.mode, "profile_bytes": len(profile)}
    output.write(json.dumps(header).encode() + b"\n" + profile)
    output.write(pixels)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
