"""Bounds on what one request may bring."""

from dataclasses import dataclass, fields

from fastlook._errors import InputError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one request's inputs. Anything larger raises `LimitError`."""

    max_image_pixels: int = 250_000_000
    max_image_bytes: int = 256 * 2**20
    max_images: int = 64
    max_schema_bytes: int = 256 * 2**10

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise InputError(f"{field.name} must be a whole number above 0, not {value!r}.", field.name)
