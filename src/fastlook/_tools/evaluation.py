"""Compares a quantized model with its original, with one of them loaded at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._engine.config import EngineConfig
from fastlook._engine.model import Model, load_checkpoint
from fastlook._errors import InputError
from fastlook._models.registry import family_of
from fastlook._quant.scheme import Scheme
from fastlook._tools.builtin_examples import builtin_examples
from fastlook._tools.examples import Example
from fastlook._tools.exchanges import Exchange, answer_examples
from fastlook._tools.passages import embed_passage, memory_errors_explained, run_passage
from fastlook._tools.progress import progress
from fastlook._tools.scores import Scores, score

_ROWS = 64  # rows of logits at once


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a model expects at each token of the answers. Final states are a small part of logits' size."""

    states: Tensor  # [tokens, hidden] on the host
    head: Callable[[Tensor], Tensor]
    device: torch.device

    def logits(self) -> Iterator[Tensor]:
        return (self.head(rows.to(self.device)) for rows in self.states.split(_ROWS))


@torch.inference_mode()
def evaluate(
    original: Checkpoint,
    quantized: Checkpoint | Scheme | None,
    examples: Sequence[Example] | None,
    *,
    max_tokens: int,
    max_image_tokens: int | None = None,
    loading: Mapping[str, Any],
) -> Scores:
    """`quantized` is a saved model, or a scheme to apply while loading.

    `loading` applies to both models, but for its `kv_dtype`, which is part of what is judged.
    """
    if quantized is not None:
        _check_comparable(original, quantized)
    EngineConfig(original, kv_dtype=loading.get("kv_dtype"))  # refuses a wrong one before the slow part
    examples = examples or builtin_examples(with_images=family_of(original).vision is not None)
    with memory_errors_explained():
        with load_checkpoint(original, **{**loading, "kv_dtype": None}) as model:
            exchanges = answer_examples(model, original, examples, max_tokens, max_image_tokens)
            expected = predict(model, exchanges)
        if isinstance(quantized, Scheme):
            model = load_checkpoint(
                original, quantize=quantized.kind, group_size=quantized.group_size, **loading
            )
        else:
            model = load_checkpoint(quantized or original, **loading)
        with model:
            return compare(expected, predict(model, exchanges), exchanges)


def predict(model: Model, exchanges: Sequence[Exchange]) -> Predictions:
    """Keeps the model's output head alive, and nothing else of it."""
    decoder, states = model._runner.decoder, []
    for exchange in progress(exchanges, "Reading", "example"):
        passage = embed_passage(model._runner, exchange.prompt, exchange.answer)
        states.append(run_passage(decoder, passage)[-len(exchange.answer) :].to("cpu", copy=True))
    head = replace(decoder, blocks=[], embedding=torch.empty(0))
    return Predictions(torch.cat(states), head.logits, model.device)


def compare(expected: Predictions, actual: Predictions, exchanges: Sequence[Exchange]) -> Scores:
    tokens = torch.tensor([token for exchange in exchanges for token in exchange.answer])
    return score(zip(expected.logits(), actual.logits(), tokens.split(_ROWS), strict=True))


def _check_comparable(original: Checkpoint, quantized: Checkpoint | Scheme) -> None:
    if original.scheme is not None:
        raise InputError(
            f"{original.name} is already {original.scheme}. Name the unquantized model as MODEL, "
            "and this one with --against.",
            "model",
        )
    if isinstance(quantized, Scheme):
        return
    if quantized.scheme is None:
        raise InputError(f"{quantized.name} is not quantized. --against takes a quantized model.", "against")
    if _identity(original) != _identity(quantized):
        raise InputError(
            f"{quantized.name} is not a quantized {original.name}: their shapes differ.",
            "against",
        )


def _identity(checkpoint: Checkpoint) -> tuple[Any, ...]:
    family = family_of(checkpoint)
    config = family.decoder
    return type(family.vision), len(config.blocks), config.hidden_size, config.vocab_size
