"""A prompt as another model with the same vocabulary would read it."""

import numpy as np

from fastlook._models.family import Family
from fastlook._prompt.prompt import PlacedImage, Prompt, place_image


def translate(prompt: Prompt, source: Family, target: Family) -> Prompt:
    """Each image is planned again, with no more tokens than before. A text model does without them."""
    ids: list[int] = []
    images: list[PlacedImage] = []
    copied = 0
    for image in prompt.images:
        assert source.vision
        old = source.vision.expand(image.plan)
        start = int(image.rows[0]) - old.index(source.vision.image_token_id)
        ids += prompt.token_ids[copied:start]
        copied = start + len(old)
        if target.vision:
            plan = target.vision.plan(*image.picture.size, image.plan.tokens, len(prompt.images))
            images.append(place_image(target.vision, image.picture, plan, ids))
    ids += prompt.token_ids[copied:]
    ids = [token if token < target.decoder.vocab_size else 0 for token in ids]
    if not target.vision or not images:
        return Prompt(ids, (), np.broadcast_to(np.arange(len(ids), dtype=np.int32), (3, len(ids))))
    starts = [(int(image.rows[0]), image.plan) for image in images]
    return Prompt(ids, tuple(images), target.vision.positions(len(ids), starts))
