"""A prompt with its answer, read by the decoder in one pass rather than token by token."""

from collections import abc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fastlook._errors import GenerationError
from fastlook._models.decoder import Decoder, DeepFeatures
from fastlook._models.family import finish
from fastlook._models.layers.cache_specs import CacheSpec
from fastlook._ops.types import AHEAD, PAGE_SIZE, SLOTS, TOKENS, Run
from fastlook._prompt.prompt import Prompt
from fastlook._runtime import batch
from fastlook._runtime.runner import Runner
from fastlook._runtime.sampling import Sampling
from fastlook._runtime.sequence import Sequence
from fastlook._scheduling.scheduler import Chunk


@dataclass(frozen=True, eq=False)
class Passage:
    """On the host, so that the device's memory does not grow with the number of examples."""

    hidden: Tensor  # [rows, hidden]: the prompt, and the answer but for its last token
    fields: Tensor  # of a batch that holds it alone, on pages numbered from 1
    deep: DeepFeatures | None
    per_layer: Tensor | None
    caches: dict[CacheSpec, Tensor] | None  # what blocks left, if later ones read it


def embed_passage(runner: Runner, prompt: Prompt, answer: abc.Sequence[int]) -> Passage:
    """The runner must be idle."""
    sequence, groups, decoder = Sequence(prompt, Sampling(), 0), len(runner.cache.pages), runner.decoder
    sequence.tokens += answer[:-1]
    rows = len(sequence.tokens)
    sequence.table, sequence.pages = 0, [list(range(1, -(-rows // PAGE_SIZE) + 1))] * groups
    chunks = [Chunk(sequence, 0, rows, False)]
    fields = torch.from_numpy(batch.pack(chunks, rows, groups))
    tokens = fields[TOKENS].to(runner.ops.device)
    hidden, deep = decoder.embed(tokens, tokens), None
    for item in prompt.media:
        assert runner.media
        sequence.features[item.key] = finish(runner.media.encode([(item.data, item.plan)]))[0]
    if placed := batch.take_features(chunks, [Run(0, rows, 0, 0)], runner.ops):
        hidden[placed.rows] = placed.features[0]
        deep = (
            DeepFeatures(placed.rows.cpu(), placed.features[1:].cpu()) if len(placed.features) > 1 else None
        )
    per_layer = decoder.per_layer(runner.ops, tokens, hidden).cpu() if decoder.per_layer else None
    shares = decoder.config.caching_blocks < len(decoder.blocks)
    return Passage(hidden.cpu(), fields, deep, per_layer, {} if shares else None)


def run_passage(decoder: Decoder, passage: Passage, first_layer: int = 0) -> Tensor:
    """Every row's state after the decoder's blocks, which are the model's from `first_layer` on."""
    config, device, rows = decoder.config, decoder.ops.device, len(passage.hidden)
    pages, ahead = -(-rows // PAGE_SIZE), int(passage.fields[AHEAD].max())
    tables = torch.arange(1, pages + 1, dtype=torch.int32, device=device).repeat(len(config.reaches), 1, 1)
    described = batch.Shape(rows, pages, long_runs=(Run(0, rows, 0, 0, ahead and ahead + 1),)).batch(
        passage.fields[: SLOTS + len(tables)].to(device), tables
    )
    hidden = passage.hidden.to(device, copy=True)
    # Only the last keys of each kind are read again, so a block may write over those of the one before.
    specs = [block.mixer.cache for block in config.blocks]
    caches = {spec: hidden.new_zeros((pages + 1, *spec.page_shape), dtype=spec.dtype) for spec in set(specs)}
    caches |= {spec: kept.to(device) for spec, kept in (passage.caches or {}).items() if spec in caches}
    deep, per_layer = passage.deep, passage.per_layer
    if deep is not None:
        places, features = deep.rows.to(device), deep.features.to(device)
        if 0 < first_layer <= len(features):  # the decoder adds them only between its own blocks
            hidden.index_add_(0, places, features[first_layer - 1])
        deep = DeepFeatures(places, features[first_layer:])
    if per_layer is not None:
        per_layer = per_layer[first_layer:][: len(specs)].to(device, copy=True)
    hidden = decoder.forward(hidden, described, [caches[spec] for spec in specs], deep, per_layer=per_layer)
    if passage.caches is not None and len(specs) == 1:
        passage.caches[specs[0]] = caches[specs[0]].cpu()
    return hidden


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    """A passage is read whole, so it may need more than the engine planned for."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise GenerationError(
            "The device ran out of memory. Use shorter examples, a lower --max-image-tokens, or --device cpu."
        ) from None
