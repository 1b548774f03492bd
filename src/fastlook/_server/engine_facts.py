"""What the protocols must know of a model or an answer, and the library does not make public."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastlook._errors import InputError

if TYPE_CHECKING:
    from fastlook import Answer, Model


def can_think(model: "Model") -> bool:
    thinking = getattr(model._prompts, "thinking", None)  # a speech model has none
    return thinking is not None and thinking.is_possible


def token_side(model: "Model") -> int | None:
    """The side in pixels of an image token's square, for families that keep a picture's own resolution."""
    tower = getattr(model._prompts._vision, "tower", None) if model.supports_images else None
    return getattr(tower, "cell", None)


def spelled_prompt(model: "Model", tokens: Any, where: str) -> str:
    size = getattr(model, "_vocab_size", 0)
    is_list = isinstance(tokens, list) and 0 < len(tokens) <= model.context
    if not is_list or not all(type(token) is int and 0 <= token < size for token in tokens):
        raise InputError(
            f"{where} must be a text, or up to {model.context:,} token ids below {size:,}.", where
        )
    return model._vocabulary.spelled(tokens)


def reasoning_tokens(model: "Model", answer: "Answer") -> int:
    if not answer.reasoning:
        return 0
    thinking, tokens = model._prompts.thinking, answer.token_ids
    if thinking.close_id in tokens:
        return tokens.index(thinking.close_id) + 1
    return min(len(thinking.encode(answer.reasoning)), len(tokens))


def stop_string(model: "Model", answer: "Answer", stops: Sequence[str]) -> str | None:
    """The one that the answer's last token completed, if any."""
    tail = answer.token_ids[-max((len(stop.encode()) for stop in stops), default=1) :]
    text, before = model._vocabulary.spelled(tail), model._vocabulary.spelled(tail[:-1])
    completed = [stop for stop in stops if text.count(stop) > before.count(stop)]
    return min(completed, key=text.rfind, default=None) if answer.finish_reason == "stop" else None
