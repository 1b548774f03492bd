"""Bounds on what one request may bring."""

from dataclasses import dataclass, fields

from fastlook._errors import InputError, LimitError

_LONGEST_SIDE = 1_000_000  # decoders and resizers spend far more on a row or column than on a pixel


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one request's inputs. Anything larger raises `LimitError`."""

    max_image_pixels: int = 250_000_000
    max_image_bytes: int = 256 * 2**20
    max_images: int = 64  # a clip counts as one
    max_schema_bytes: int = 256 * 2**10
    max_video_bytes: int = 4 * 2**30
    max_video_pixels: int = 40_000_000  # of one frame
    max_video_decode_seconds: int = 60

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise InputError(f"{field.name} must be a whole number above 0, not {value!r}.", field.name)


def check_bytes(count: int, label: str, limits: Limits) -> None:
    if count > limits.max_image_bytes:
        raise LimitError(
            f"{label} is larger than {limits.max_image_bytes:,} bytes. "
            "Send a smaller file, or raise max_image_bytes.",
            "images",
        )


def check_pixels(width: int, height: int, label: str, limits: Limits) -> None:
    if width < 1 or height < 1:
        raise InputError(f"{label} is empty: it is {width}×{height} pixels.", "images")
    if width * height > limits.max_image_pixels:
        raise LimitError(
            f"{label} is {width:,}×{height:,} pixels, more than the limit of {limits.max_image_pixels:,}. "
            "Shrink it, or raise max_image_pixels.",
            "images",
        )
    if max(width, height) > _LONGEST_SIDE:
        raise LimitError(
            f"{label} is {width:,}×{height:,} pixels, and no side may exceed {_LONGEST_SIDE:,}. Shrink it.",
            "images",
        )
