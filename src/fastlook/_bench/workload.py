"""The reference job: one photo and a short question in, a fixed number of tokens out."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice, product
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, ImageDraw

from fastlook._engine.options import Options

# With a preset's tokenizer, the first makes a LLaVA-NeXT prompt of 20 text tokens; the second is 20 tokens.
QUESTION = "Describe this picture in detail and say where it is."
FOLLOW_UP = "Now list the main colors that you can see, from the most common to the least and explain."

_NOUNS = """bird boat book bridge car cat chair coffee dog flower house lamp map phone receipt report shoe
    street train tree""".split()  # noqa: SIM905

_OBJECT = {
    "type": "object",
    "properties": {
        "label": {"type": "string", "maxLength": 40},
        "count": {"type": "integer", "minimum": 0, "maximum": 999},
        "color": {"enum": ["red", "green", "blue", "other"]},
        "in_front": {"type": "boolean"},
    },
    "required": ["label", "count", "color", "in_front"],
    "additionalProperties": False,
}

GREEDY = Options(temperature=0.0, repetition_penalty=1.0, ignore_eos=True)
SAMPLED = GREEDY | Options(temperature=1.0, top_k=50, top_p=0.9, seed=0)
_WIDTH, _HEIGHT = 1024, 768


def labels(number: int) -> list[str]:
    """Nouns, and past twenty pairs of them."""
    names = (" ".join(words) for length in count(1) for words in product(_NOUNS, repeat=length))
    return list(islice(names, number))


def schema_for(tokens: int) -> dict[str, Any]:
    """A schema that no answer can finish within `tokens`: each object takes well over eight."""
    return {"type": "array", "items": _OBJECT, "minItems": tokens // 8 + 1}


def photos() -> Iterator[bytes]:
    """1024 x 768 JPEGs with a photo's file size. No two have the same pixels, so no cache can help."""
    scene = _scene()
    for number in count():
        moved = np.roll(scene, (number // _WIDTH, 37 * number), axis=(0, 1))
        file = io.BytesIO()
        Image.fromarray(moved).save(file, "JPEG", quality=90)
        yield file.getvalue()


def unseen_photos(size: tuple[int, int], number: int) -> list[bytes]:
    """Like `photos`, at any size, and new in each run too: a server may remember the last one."""
    scene = np.asarray(Image.fromarray(_scene()).resize(size))

    def photo(shift: int) -> bytes:
        moved = np.roll(scene, divmod(shift, size[0]), axis=(0, 1))
        return simplejpeg.encode_jpeg(moved, quality=90, colorsubsampling="420")

    with ThreadPoolExecutor() as pool:
        return list(pool.map(photo, np.random.default_rng().choice(size[0] * size[1], number, replace=False)))


def _scene() -> np.ndarray:
    """Shapes with sharp edges under noise of every scale, which costs a JPEG decoder what a photo does."""
    random = np.random.default_rng(0)
    shapes = Image.new("RGB", (_WIDTH, _HEIGHT), "gray")
    draw = ImageDraw.Draw(shapes)
    for size in range(400, 10, -5):
        left, top = int(random.integers(-size // 2, _WIDTH)), int(random.integers(-size // 2, _HEIGHT))
        draw.ellipse(
            (left, top, left + size, top + size * 2 // 3), tuple(random.integers(30, 225, 3).tolist())
        )
    scene = np.asarray(shapes, dtype=np.float32)
    for cell, strength, channels in ((128, 0.35, 3), (32, 0.25, 3), (8, 0.15, 1), (2, 0.08, 1)):
        noise = random.integers(0, 256, (_HEIGHT // cell, _WIDTH // cell, channels), dtype=np.uint8)
        layer = Image.fromarray(noise.squeeze()).resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)
        scene += strength * (np.atleast_3d(np.asarray(layer, dtype=np.float32)) - 128)
    return scene.clip(0, 255).astype(np.uint8)
