"""Loads a model together with its drafter."""

from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.opening import open_checkpoint
from fastlook._engine.loading import checked_limits, explaining_memory, load_parts, plan_loading
from fastlook._engine.model import Model
from fastlook._engine.settings import whole_number
from fastlook._errors import InputError, LoadError
from fastlook._limits import Limits
from fastlook._models.family import Family
from fastlook._models.registry import FAMILIES, family_of
from fastlook._runtime.memory import parse_size
from fastlook._runtime.runner import Runner
from fastlook._speculation.drafter import Drafter, NgramDrafter
from fastlook._speculation.loop import SpeculativeLoop
from fastlook._speculation.model_drafter import ModelDrafter

DEFAULT_TOKENS = 4
_MOST_TOKENS = 15
_CAPPED_CONTEXT = 4096


def load_with_draft(
    checkpoint: Checkpoint,
    draft: str | PathLike[str] | Drafter,
    speculate: int | None = None,
    *,
    limits: Limits | None = None,
    **options: Any,
) -> Model:
    """`options` are those of `plan_loading`."""
    tokens = DEFAULT_TOKENS if speculate is None else whole_number("speculate", speculate, 1, _MOST_TOKENS)
    limits, family = checked_limits(limits), family_of(checkpoint)
    setup = plan_loading(checkpoint, family, **options)  # so that its errors come before any weight is read
    with explaining_memory(setup.ops.device):
        if isinstance(draft, Drafter) or draft == "ngram":
            runner = _runner(checkpoint, family, options)
            drafter = draft if isinstance(draft, Drafter) else NgramDrafter()
        else:
            small_family, small = _load_draft(checkpoint, draft, options)
            if options.get("max_memory") is not None:
                options["max_memory"] = max(parse_size(options["max_memory"]) - small.plan.first_bytes, 1)
            runner = _runner(checkpoint, family, options)
            drafter = ModelDrafter(
                small, small_family, family, small.decoder.weight_bytes / runner.decoder.weight_bytes
            )
        return Model(
            checkpoint, family, runner, limits, partial(SpeculativeLoop, drafter=drafter, tokens=tokens)
        )


def _load_draft(
    target: Checkpoint, draft: str | PathLike[str], options: dict[str, Any]
) -> tuple[Family, Runner]:
    if not isinstance(draft, str | PathLike):
        raise InputError(f'draft must be "ngram", "int4", a hub name or a folder, not {draft!r}.', "draft")
    if draft == "int4" and (target.scheme or options.get("quantize") == "int4"):
        raise InputError(
            'draft="int4" needs a model that is stored unquantized, and not run in int4.', "draft"
        )
    checkpoint = target if draft == "int4" else open_checkpoint(draft, model_types=FAMILIES)
    _check_vocabulary(checkpoint, target)
    family, capped = family_of(checkpoint), options.get("max_memory") is not None
    context = options.get("context") or (_CAPPED_CONTEXT if capped else None)
    own = {
        "context": context and min(context, family.decoder.max_positions),
        "quantize": "int4" if draft == "int4" else None,
        "group_size": None,
        "max_memory": None,
    }
    return family, _runner(checkpoint, family, options | own, grows=not capped)


def _runner(checkpoint: Checkpoint, family: Family, options: dict[str, Any], grows: bool = True) -> Runner:
    setup = plan_loading(checkpoint, family, **options)
    plan = setup.plan if grows else replace(setup.plan, max_pages=setup.plan.first_pages)
    decoder, encoder = load_parts(checkpoint, setup)
    with torch.inference_mode():
        return Runner(decoder, family.vision, encoder, plan)


def _check_vocabulary(draft: Checkpoint, target: Checkpoint) -> None:
    """Added tokens may differ: a vision model has more of them than the text model under it."""
    ours, theirs = (
        each.tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False) for each in (draft, target)
    )
    if ours != theirs:
        differing = len(dict(ours.items() ^ theirs.items()))
        raise LoadError(
            f"{draft.name} cannot draft for {target.name}: vocabularies differ in {differing:,} tokens. "
            'Choose a model with the same tokenizer, or draft="ngram" or "int4".'
        )
