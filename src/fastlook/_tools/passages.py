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
from fastlook._ops.types import PAGE_SIZE, SLOTS, TOKENS, Run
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


def embed_passage(runner: Runner, prompt: Prompt, answer: abc.Sequence[int]) -> Passage:
    """The runner must be idle."""
    sequence, groups, embedding = (
        Sequence(prompt, Sampling(), 0),
        len(runner.cache.pages),
        runner.decoder.embedding,
    )
    sequence.tokens += answer[:-1]
    rows = len(sequence.tokens)
    sequence.table, sequence.pages = 0, [list(range(1, -(-rows // PAGE_SIZE) + 1))] * groups
    chunks = [Chunk(sequence, 0, rows, False)]
    fields = torch.from_numpy(batch.pack(chunks, rows, groups))
    hidden = embedding[fields[TOKENS].to(embedding.device)].cpu()
    for item in prompt.media:
        assert runner.media
        sequence.features[item.key] = finish(runner.media.encode([(item.data, item.plan)]))[0].cpu()
    if placed := batch.take_features(chunks, [Run(0, rows, 0, 0)], runner.ops):
        hidden[placed.rows.cpu()] = placed.features[0]
    deep = (
        DeepFeatures(placed.rows.cpu(), placed.features[1:]) if placed and len(placed.features) > 1 else None
    )
    return Passage(hidden, fields, deep)


def run_passage(decoder: Decoder, passage: Passage, first_layer: int = 0) -> Tensor:
    """Every row's state after the decoder's blocks, which are the model's from `first_layer` on."""
    config, device, rows = decoder.config, decoder.ops.device, len(passage.hidden)
    pages = -(-rows // PAGE_SIZE)
    tables = torch.arange(1, pages + 1, dtype=torch.int32, device=device).repeat(len(config.reaches), 1, 1)
    described = batch.Shape(rows, pages, long_runs=(Run(0, rows, 0, 0),)).batch(
        passage.fields[: SLOTS + len(tables)].to(device), tables
    )
    hidden = passage.hidden.to(device, copy=True)
    # No later step reads the keys, so each block may write over those of the one before.
    specs = [block.mixer.cache for block in config.blocks]
    caches = {spec: hidden.new_zeros((pages + 1, *spec.page_shape), dtype=spec.dtype) for spec in set(specs)}
    deep = passage.deep
    if deep is not None:
        places, features = deep.rows.to(device), deep.features.to(device)
        if 0 < first_layer <= len(features):  # the decoder adds them only between its own blocks
            hidden.index_add_(0, places, features[first_layer - 1])
        deep = DeepFeatures(places, features[first_layer:])
    return decoder.forward(hidden, described, [caches[spec] for spec in specs], deep)


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    """A passage is read whole, so it may need more than the engine planned for."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise GenerationError(
            "The device ran out of memory. Use shorter examples, a lower --max-image-tokens, or --device cpu."
        ) from None
