"""Loads a model together with its drafter."""

from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.loading import Setup, checked_limits, explaining_memory, load_parts, plan_loading
from fastlook._engine.model import Model
from fastlook._engine.settings import whole_number
from fastlook._errors import InputError, LoadError
from fastlook._limits import Limits
from fastlook._models.registry import FAMILIES, family_of
from fastlook._runtime.memory import measure_memory
from fastlook._runtime.runner import Runner
from fastlook._speculation.drafter import Drafter, NgramDrafter
from fastlook._speculation.loop import SpeculativeLoop
from fastlook._speculation.model_drafter import ModelDrafter

DEFAULT_TOKENS = 4
_MOST_TOKENS = 15
_DRAFT_CONTEXT = 4096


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
    small = (
        None if isinstance(draft, Drafter) or draft == "ngram" else _plan_draft(checkpoint, draft, options)
    )

    def measure(device: torch.device, cap: int | None, held: int) -> tuple[int, int]:
        allowed, overhead = measure_memory(device, cap, held)
        return allowed, overhead + (small[1].plan.first_bytes if small else 0)

    setup = plan_loading(checkpoint, family, measure=measure, **options)
    with explaining_memory(setup.ops.device):
        runner = _load_runner(checkpoint, setup)
        drafter = draft if isinstance(draft, Drafter) else NgramDrafter()
        if small:
            helper = _load_runner(*small)
            cost = helper.decoder.weight_bytes / runner.decoder.weight_bytes
            drafter = ModelDrafter(helper, small[1].family, family, cost)
        make_loop = partial(SpeculativeLoop, drafter=drafter, tokens=tokens)
        return Model(checkpoint, family, runner, limits, make_loop)


def _plan_draft(
    target: Checkpoint, draft: str | PathLike[str], options: dict[str, Any]
) -> tuple[Checkpoint, Setup]:
    if not isinstance(draft, str | PathLike):
        raise InputError(f'draft must be "ngram", "int4", a hub name or a folder, not {draft!r}.', "draft")
    if draft == "int4" and (target.scheme or options.get("quantize") == "int4"):
        raise InputError(
            'draft="int4" needs a model that is stored unquantized, and not run in int4.', "draft"
        )
    checkpoint = target if draft == "int4" else open_checkpoint(draft, model_types=FAMILIES)
    _check_vocabulary(checkpoint, target)
    family, context = family_of(checkpoint), options.get("context")
    context = _DRAFT_CONTEXT if context is None else whole_number("context", context, 1)
    own: dict[str, Any] = {
        "context": min(context, family.decoder.max_positions),
        "quantize": "int4" if draft == "int4" else None,
        "group_size": None,
        "max_memory": None,
        "graphs_tower": False,  # their room would come out of the model's
    }
    setup = plan_loading(checkpoint, family, **options | own)
    if options.get("max_memory") is not None:  # the model's cache takes all the rest
        setup = replace(setup, plan=replace(setup.plan, max_pages=setup.plan.first_pages))
    return checkpoint, setup


def _load_runner(checkpoint: Checkpoint, setup: Setup) -> Runner:
    decoder, encoder = load_parts(checkpoint, setup)
    with torch.inference_mode():
        return Runner(decoder, setup.family.vision, encoder, setup.plan)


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
