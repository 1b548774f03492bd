"""From a PIL image of any mode to upright 8-bit sRGB."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastlook._media.cicp import Cicp, to_srgb
from fastlook._media.depth import deep_grey

if TYPE_CHECKING:
    from PIL import ImageCms

_ORIENTATION, _ICC_PROFILE = 274, 34675
_WIDTH, _HEIGHT, _X_RESOLUTION, _Y_RESOLUTION = 256, 257, 282, 283
_XMP = {"xmp", "XML:com.adobe.xmp"}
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
_LONGEST_PIXEL = 4.5  # a fax's may be over 4 times as tall as wide; more is a mistake in the file
_FAINT, _LIGHT, _DARK = 32, 224, 48  # an alpha that hardly shows, and levels that merge with white or black
_LEAST_OUTLINE = 32  # pixels


def normalize(image: Image.Image, cicp: Cicp | None = None) -> Image.Image:
    """Decodes `image` and leaves it unchanged. One that needs nothing done comes back itself."""
    key, size = _transparent_key(image), shown_size(image)
    load(image)
    turn, profile = _turn(image), _profile(image)
    colour, alpha = _split(image, key)
    if size != colour.size:
        colour, alpha = colour.resize(size), alpha and alpha.resize(size)
    if cicp and not cicp.is_srgb and (cicp.is_hdr or not profile):
        result = to_srgb(colour, cicp)
    else:
        result = _to_srgb(colour, profile)
    if alpha is not None and alpha.getextrema() != (255, 255):
        ground = Image.new("RGB", result.size, (_ground_level(result, alpha),) * 3)
        ground.paste(result, mask=alpha)
        result = ground
    return result if turn is None else result.transpose(turn)


def needs_nothing(image: Image.Image) -> bool:
    """Whether an image without transparency is upright sRGB as stored. A JPEG's header is enough."""
    profile = _profile(image)
    as_stored = _turn(image) is None and shown_size(image) == image.size
    return image.mode == "RGB" and as_stored and not (profile and _transform(profile, "RGB"))


def shown_size(image: Image.Image) -> tuple[int, int]:
    """With square pixels: the coarser direction is stretched. The header is enough."""
    (width, height), tags = image.size, getattr(image, "tag_v2", None)
    # An edited copy keeps `info`, though its pixels may have been made square.
    info = image.info if image.format else {}
    density = info.get("dpi") or info.get("aspect") or info.get("jfif_density") or (1, 1)
    if tags is not None:
        density = tags.get(_X_RESOLUTION), tags.get(_Y_RESOLUTION)
        # Pillow turns a TIFF itself, and then drops the tag.
        was_turned = width != height and (height, width) == (tags.get(_WIDTH), tags.get(_HEIGHT))
        if was_turned or tags.get(_ORIENTATION, 1) in range(5, 9):
            density = density[::-1]
    try:
        tall = float(density[0]) / float(density[1])
    except (TypeError, ValueError, ZeroDivisionError):
        return width, height
    if not 1 / _LONGEST_PIXEL < tall < _LONGEST_PIXEL or abs(tall - 1) < 0.02:
        return width, height
    return (width, round(height * tall)) if tall > 1 else (round(width / tall), height)


def load(image: Image.Image) -> None:
    tags = getattr(image, "tag_v2", None)
    if tags is None:
        image.load()
        return
    if _ORIENTATION not in tags:
        image.getexif().pop(_ORIENTATION, None)  # it came from XMP, and Pillow would turn the pixels by it
    # Pillow scrambles a turned TIFF if it maps the file, which it does only when it knows the name.
    name, vars(image)["filename"] = getattr(image, "filename", ""), ""
    try:
        image.load()
    finally:
        vars(image)["filename"] = name


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Viewers go by EXIF alone. Pillow falls back on XMP, which editors leave stale."""
    if image.info.keys() & _XMP:
        info, image = image.info, Image.Image()
        image.info = {key: value for key, value in info.items() if key not in _XMP}
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # damaged metadata fails in many ways, and viewers show the pixels as stored
        return None


def _profile(image: Image.Image) -> Any:
    """In a TIFF, Pillow's `info` keeps the profile of an earlier page."""
    tags = getattr(image, "tag_v2", None)
    return image.info.get("icc_profile") if tags is None else tags.get(_ICC_PROFILE)


def _ground_level(colour: Image.Image, alpha: Image.Image) -> int:
    """White, unless a tenth of the artwork's outline would vanish. Then black, or grey beside dark ink."""
    opacity, grey = np.asarray(alpha), np.asarray(colour.convert("L"))
    shown = opacity >= _FAINT
    outline, light = shown & _grown(~shown), shown & (grey >= _LIGHT)
    # White that was smoothed against black has edges as grey as they are opaque, and those are no ink.
    ink = shown & ~light & (np.maximum(grey, opacity) - np.minimum(grey, opacity) > 8)
    lost = np.count_nonzero(outline & _grown(light) & ~_grown(ink))  # a pale fringe around ink is no loss
    if lost < max(_LEAST_OUTLINE, np.count_nonzero(outline) / 10):
        return 255
    return 128 if np.count_nonzero(outline & _grown(ink & (grey < _DARK))) >= _LEAST_OUTLINE else 0


def _grown(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """By one pixel each way."""
    padded = np.pad(mask, 1)
    wide = padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:]
    return wide[:-2] | wide[1:-1] | wide[2:]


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
        return deep_grey(image, values), None if key is None else Image.fromarray(values != key).convert("L")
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
