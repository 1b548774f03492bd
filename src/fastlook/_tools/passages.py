"""A prompt with its answer, read by the decoder in one pass rather than token by token."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastlook._errors import GenerationError
from fastlook._models.decoder import Decoder, DeepFeatures
from fastlook._ops.types import PAGE_SIZE, Run, Step
from fastlook._prompt.prompt import Prompt
from fastlook._runtime.runner import Runner


@dataclass(frozen=True, eq=False)
class Passage:
    """On the host, so that the device's memory does not grow with the number of examples."""

    hidden: Tensor  # [rows, hidden]: the prompt, and the answer but for its last token
    positions: Tensor  # int32 [3, rows]
    deep: DeepFeatures | None


def embed_passage(runner: Runner, prompt: Prompt, answer: Sequence[int]) -> Passage:
    """The runner must be idle."""
    fed, embedding = list(answer[:-1]), runner.decoder.embedding
    ids = torch.tensor(prompt.token_ids + fed)
    for image in prompt.images:
        ids[image.rows] = 0  # features replace these rows, and the image token may have no embedding
    hidden = embedding[ids.to(embedding.device)].cpu()
    later = np.broadcast_to(prompt.positions.max() + 1 + np.arange(len(fed)), (3, len(fed)))
    positions = torch.tensor(
        np.concatenate((prompt.positions, later), axis=1), dtype=torch.int32
    ).contiguous()
    if runner.features is None or not prompt.images:
        return Passage(hidden, positions, None)
    rows = torch.tensor(np.concatenate([image.rows for image in prompt.images]))
    features = torch.cat([runner.features.get(image).cpu() for image in prompt.images], dim=1)
    hidden[rows] = features[0]
    return Passage(hidden, positions, DeepFeatures(rows, features[1:]) if len(features) > 1 else None)


def run_passage(decoder: Decoder, passage: Passage, first_layer: int = 0) -> Tensor:
    """Every row's state after the decoder's layers, which are the model's from `first_layer` on."""
    config, device, rows = decoder.config, decoder.ops.device, len(passage.hidden)
    pages = -(-rows // PAGE_SIZE)
    index = torch.arange(rows, dtype=torch.int32, device=device)
    step = Step(
        positions=passage.positions.to(device),
        slots=index,
        lengths=index + 1,
        cached=torch.zeros_like(index),
        tables=torch.zeros_like(index),
        page_table=index[None, :pages],
        long_runs=(Run(first_row=0, rows=rows, cached=0, table=0),),
    )
    hidden = passage.hidden.to(device, copy=True)
    # No later step reads the keys, so each layer may write over those of the one before.
    cache = hidden.new_zeros((pages, 2, config.kv_heads, PAGE_SIZE, config.head_dim))
    deep = passage.deep
    if deep is not None:
        places, features = deep.rows.to(device), deep.features.to(device)
        if 0 < first_layer <= len(features):  # the decoder adds them only between its own layers
            hidden.index_add_(0, places, features[first_layer - 1])
        deep = DeepFeatures(places, features[first_layer:])
    return decoder.forward(hidden, step, [cache] * config.layers, deep)


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    """A passage is read whole, so it may need more than the engine planned for."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise GenerationError(
            "The device ran out of memory. Use shorter examples, a lower --max-image-tokens, or --device cpu."
        ) from None
