"""The images and prompts that calibration and evaluation run on."""

import os
from dataclasses import dataclass
from itertools import islice

from fastlook._batch.manifest import read_manifest
from fastlook._errors import InputError
from fastlook._limits import Limits
from fastlook._media.reader import ImageSource, read_image

DEFAULT_PROMPT = "Describe this image in detail."


@dataclass(frozen=True, eq=False)
class Example:
    origin: str  # where a user would look to mend it
    prompt: str
    images: tuple[ImageSource, ...] = ()
    answer: str | None = None  # None leaves it to the model


def read_examples(path: str | os.PathLike[str], most: int, limits: Limits | None = None) -> list[Example]:
    """The first rows of a manifest. Each image is decoded here, so that a bad one costs no model load."""
    examples = []
    for row in islice(read_manifest(path), most):
        origin = f"{path}, line {row.line}"
        answer = next((value for name, value in row.columns.items() if name.lower() == "answer"), None)
        if not row.parts and row.prompt is None:
            raise InputError(f"{origin} has neither an image nor a prompt.")
        if not isinstance(answer, str | None):
            raise InputError(f"{origin}: 'answer' must be a string, not {type(answer).__name__}.")
        images = row.contents
        try:
            for image in images:
                read_image(image, limits=limits)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error
        examples.append(Example(origin, row.prompt or DEFAULT_PROMPT, images, answer or None))
    if not examples:
        raise InputError(
            f'{path} has no rows. Add lines such as {{"image": "a.jpg", "prompt": "What is it?"}}.'
        )
    return examples
