"""Gives each example an answer, so that the tools see the tokens that a model writes as well as reads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._engine.model import Model
from fastlook._errors import FastlookError, InputError
from fastlook._prompt.encoding import TextEncoder
from fastlook._prompt.prompt import Prompt
from fastlook._tools.examples import Example
from fastlook._tools.progress import progress


@dataclass(frozen=True, eq=False)
class Exchange:
    prompt: Prompt
    answer: list[int]  # never empty


def answer_examples(
    model: Model,
    checkpoint: Checkpoint,
    examples: Sequence[Example],
    max_tokens: int,
    max_image_tokens: int | None,
) -> list[Exchange]:
    """An example's own answer where it has one, and else the model's greedy one."""
    prompts = []
    for example in examples:
        with _blamed_on(example):
            prompts.append(
                model._prompts.build(example.prompt, example.images, max_image_tokens=max_image_tokens)
            )
    options = {"max_tokens": max_tokens, "max_image_tokens": max_image_tokens, "temperature": 0}
    outcomes = model.generate_each(
        {"prompt": each.prompt, "images": each.images, **options} for each in examples if each.answer is None
    )
    encoder = TextEncoder(checkpoint.tokenizer, checkpoint.eos_token_ids)
    exchanges = []
    for example, prompt in zip(progress(examples, "Answering", "example"), prompts, strict=True):
        with _blamed_on(example):
            if example.answer is not None:
                tokens = encoder.encode(encoder.protect(example.answer), add_start=False)
                if not 0 < len(tokens) <= (room := model.context + 1 - len(prompt.token_ids)):
                    raise InputError(f"The answer has {len(tokens)} tokens, and must have 1 to {room}.")
            elif isinstance(outcome := next(outcomes), FastlookError):
                raise outcome
            else:
                tokens = outcome.token_ids
        exchanges.append(Exchange(prompt, tokens))
    return exchanges


@contextmanager
def _blamed_on(example: Example) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{example.origin}: {error}") from error
