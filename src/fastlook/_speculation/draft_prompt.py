"""A prompt as another model with the same vocabulary would read it."""

from fastlook._models.family import Family
from fastlook._prompt.prompt import PlacedImage, Prompt, assemble, place_image


def translate(prompt: Prompt, target: Family) -> Prompt:
    """Each image is planned again, with no more tokens than before. A text model does without them."""
    ids: list[int] = []
    images: list[PlacedImage] = []
    copied = 0
    for image in prompt.images:
        ids += prompt.token_ids[copied : image.whole.start]
        copied = image.whole.stop
        if target.vision:
            plan = target.vision.plan(*image.picture.size, image.plan.tokens, len(prompt.images))
            images.append(place_image(target.vision, image.picture, plan, ids))
    ids += prompt.token_ids[copied:]
    ids = [token if token < target.decoder.vocab_size else 0 for token in ids]
    return assemble(target.vision, ids, images)
