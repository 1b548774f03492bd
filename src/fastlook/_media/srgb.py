"""From a PIL image of any mode to upright 8-bit sRGB."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    from PIL import ImageCms

_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC, _ICC_PROFILE = 274, 258, 262, 34675
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PREMULTIPLIED = {"La": "LA", "RGBa": "RGBA"}
_GREY = ("1", "L", "LA")


def normalize(image: Image.Image) -> Image.Image:
    """Decodes `image` and leaves it unchanged. One that needs nothing done comes back itself."""
    key = _transparent_key(image)
    _load(image)
    turn = _turn(image)
    # In a TIFF, Pillow's `info` keeps the profile of an earlier page.
    tags = getattr(image, "tag_v2", None)
    profile = image.info.get("icc_profile") if tags is None else tags.get(_ICC_PROFILE)
    colour, alpha = _split(image, key)
    result = _to_srgb(colour, profile)
    if alpha is not None and alpha.getextrema() != (255, 255):
        white = Image.new("RGB", result.size, "white")
        white.paste(result, mask=alpha)
        result = white
    return result if turn is None else result.transpose(turn)


def needs_nothing(image: Image.Image) -> bool:
    """Whether an image without transparency is upright sRGB as stored. A JPEG's header is enough."""
    profile = image.info.get("icc_profile")
    return image.mode == "RGB" and _turn(image) is None and not (profile and _transform(profile, "RGB"))


def to_eight_bits(values: NDArray[Any], white: float | None = None) -> NDArray[np.uint8]:
    """Scales from 0..white. Types with no natural range take the smallest usual one that holds them."""
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    if white is None:
        top = float(scaled.max())
        # Resampling overshoots, so floats a little above 1 still mean 0..1.
        white = 1 if values.dtype.kind == "f" and top < 2 else 255 if top < 256 else max(65535, top)
    scaled *= 255 / white
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def _load(image: Image.Image) -> None:
    """Pillow scrambles a turned TIFF if it maps the file, which it does only when it knows the name."""
    name = getattr(image, "filename", "")
    if image.format != "TIFF" or not name:
        image.load()
        return
    vars(image)["filename"] = ""
    try:
        image.load()
    finally:
        vars(image)["filename"] = name


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # damaged metadata fails in many ways, and viewers show the pixels as stored
        return None


def _transparent_key(image: Image.Image) -> Any:
    """The transparent colour in the decoded range. Pillow rescales a PNG's pixels, and not its key."""
    key = image.info.get("transparency")
    tiles = getattr(image, "tile", None)
    if key is None or image.format != "PNG" or not tiles:
        return key
    stored = tiles[0].args
    if stored == "RGB;16B":
        return tuple(value >> 8 for value in key)
    top = {"L;2": 3, "L;4": 15}.get(stored)
    return key * 255 // top if top and key <= top else key


def _split(image: Image.Image, key: Any) -> tuple[Image.Image, Image.Image | None]:
    """Colour in mode L, RGB, CMYK or LAB, and alpha if there is any."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        return _deep_grey(image, values), None if key is None else Image.fromarray(values != key).convert("L")
    if image.mode in _PREMULTIPLIED:
        image = image.convert(_PREMULTIPLIED[image.mode])
    if image.mode in ("1", "L", "RGB") and key is not None:
        values = np.asarray(image.convert("L") if image.mode == "1" else image)
        shown = np.atleast_3d(values != (255 if image.mode == "1" and key else key)).any(axis=2)
        return Image.fromarray(values), Image.fromarray(shown).convert("L")
    if image.mode in ("P", "PA") and image.has_transparency_data:
        image = image.copy().convert("RGBA")  # converting writes the key into the palette
    alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    if image.mode in ("L", "RGB", "CMYK", "LAB"):
        return image, alpha
    return image.convert("L" if image.mode in _GREY else "RGB"), alpha


def _deep_grey(image: Image.Image, values: NDArray[Any]) -> Image.Image:
    if not image.mode.startswith("I;16"):
        return Image.fromarray(to_eight_bits(values))
    tags = getattr(image, "tag_v2", {})
    white = 4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else 65535
    levels = to_eight_bits(np.arange(65536), white)
    # Pillow inverts a TIFF in which 0 is white only up to 8 bits.
    return Image.fromarray((255 - levels if tags.get(_PHOTOMETRIC) == 0 else levels)[values])


def _to_srgb(image: Image.Image, profile: Any) -> Image.Image:
    transform = _transform(profile, image.mode) if profile and isinstance(profile, bytes) else None
    if transform is not None:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> "ImageCms.ImageCmsTransform | None":
    """None if the profile changes nothing, is damaged or is for another mode: viewers ignore those."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode == "RGB":
        # Most photos carry some vendor's sRGB, and applying it would take longer than decoding them.
        levels = np.linspace(0, 255, 16).astype(np.uint8)
        probe = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(64, 64, 3)
        moved = np.asarray(transform.apply(Image.fromarray(probe))).astype(np.int16) - probe
        if np.abs(moved).mean() < 0.25:
            return None
    return transform
