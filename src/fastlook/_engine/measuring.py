"""Starts the requests that write nothing: labels, scores, embeddings and relevance."""

import time
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastlook._engine import scoring
from fastlook._engine.adapters import adapter_number
from fastlook._engine.settings import read_settings
from fastlook._engine.streams import Action, Send, Start
from fastlook._runtime.sampling import Sampling
from fastlook._runtime.sequence import Sequence

if TYPE_CHECKING:
    from fastlook._engine.model import Model


def labels(
    model: "Model", prompt: Any, images: Any, options: Mapping[str, Any], streams: bool = False
) -> Start:
    others = dict(options)
    plan = model._scorer.labels(others.pop("labels"), _is_prefilled(options))
    start = _measure(model, prompt, images, others, plan)
    return lambda send: start(scoring.as_labelled(send, streams))


def scores(model: "Model", prompt: Any, images: Any, options: Mapping[str, Any], candidates: object) -> Start:
    return _measure(
        model, prompt, images, options, model._scorer.candidates(candidates, _is_prefilled(options))
    )


def embedding(model: "Model", item: Any, images: Any, options: Mapping[str, Any]) -> Start:
    return _measure(model, *model._embedder.prepare(item, images, options), embeds=True)


def relevance(model: "Model", prompt: Any, images: Any, options: Mapping[str, Any]) -> Start:
    given = {name: value for name, value in options.items() if value is not None}
    return _measure(model, prompt, images, {**model._embedder.limits, **given}, model._scorer.relevance)


def _measure(
    model: "Model",
    prompt: Any,
    images: Any,
    options: Mapping[str, Any],
    plan: scoring.Plan,
    embeds: bool = False,
) -> Start:
    """Its outcome holds what `plan` reads."""
    started = time.perf_counter()

    def start(send: Send) -> tuple[Action, Action]:
        model._worker.check_open()
        settings = read_settings(options, {}, model._vocab_size)
        scoring.check_options(options, settings.thinking)
        if model._prompts.thinking.is_possible and not embeds and not _is_prefilled(options):
            settings = read_settings({**options, "thinking": False}, {}, model._vocab_size)
        built = model._pictures.shrink(model._build(prompt, images, options, settings, embeds))
        model._check_known(max(built.text_ids(), default=0))
        trunk = Sequence(built, Sampling(), 1)
        trunk.writes, trunk.adapter = False, adapter_number(options.get("adapter"), model.adapters)
        measurement = scoring.Measurement(trunk, plan, started, send)
        reference = weakref.ref(measurement)  # so that a stream does not hold the pictures once it is over

        def submit() -> None:
            model._worker.submit(*measurement.readers())
            model._pictures.add(trunk)

        def cancel() -> None:
            for reader in reversed(held.readers()) if (held := reference()) else ():
                model._worker.cancel(reader)

        return submit, cancel

    return start


def _is_prefilled(options: Mapping[str, Any]) -> bool:
    return bool(options.get("raw") or options.get("continue_final_message"))
