"""Checks that every kind of image source shares."""

from fastlook._errors import InputError, LimitError
from fastlook._limits import Limits

_LONGEST_SIDE = 1_000_000  # decoders and resizers spend far more on a row or column than on a pixel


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


def check_page(page: int, pages: int, label: str) -> None:
    if page > pages:
        raise InputError(f"{label} has no page {page}: it has {pages} page{'s' * (pages != 1)}.", "page")
