"""From a Higgs Audio checkpoint to a SpeechModel."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.files import Files
from fastlook._checkpoint.weights import Weights
from fastlook._engine.devices import choose_device
from fastlook._engine.loading import checked_limits, explaining_memory, plan_loading
from fastlook._engine.progress import loading_progress
from fastlook._engine.settings import whole_number
from fastlook._errors import InputError, LoadError
from fastlook._limits import Limits
from fastlook._models.decoder import packed_bytes
from fastlook._models.decoder_config import DecoderConfig
from fastlook._models.family import Family
from fastlook._quant.quantizers import make_quantizer
from fastlook._runtime import memory
from fastlook._runtime.arena import Arena
from fastlook._speech.chooser import Repeats
from fastlook._speech.codebooks import Codebooks
from fastlook._speech.codec import Codec, find_codec
from fastlook._speech.generator import FrameGenerator
from fastlook._speech.model import SpeechModel
from fastlook._speech.network import load_network, read_shapes

_DEFAULT_CONTEXT = 8192  # five minutes of sound


def load_speech(
    checkpoint: Checkpoint,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    context: int | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    max_memory: int | str | None = None,
    limits: Limits | None = None,
) -> SpeechModel:
    limits, device = checked_limits(limits), choose_device(device)
    _, books = read_shapes(checkpoint)
    # First, so that a missing package or codec is found before gigabytes are downloaded.
    codec = Codec(find_codec(_small_files(checkpoint)), books)
    generator = load_generator(
        checkpoint,
        reserved=codec.device_bytes,
        device=device,
        dtype=dtype,
        context=context,
        quantize=quantize,
        group_size=group_size,
        max_memory=max_memory,
    )
    with explaining_memory(device):
        codec.move_to(device)
    return SpeechModel(checkpoint, generator, codec, limits)


def load_generator(checkpoint: Checkpoint, *, reserved: int = 0, **options: Any) -> FrameGenerator:
    """All but the codec, for which `reserved` bytes are left free. `options` are `plan_loading`'s."""

    def measure(device: torch.device, cap: int | None, held: int) -> tuple[int, int]:
        allowed, overhead = memory.measure_memory(device, cap, held)
        return allowed, overhead + reserved

    config, books = read_shapes(checkpoint)
    repeats = _read_repeats(_small_files(checkpoint))
    as_large = _plain_decoder_as_large(config, books)
    if options.get("context") is None:
        as_large = replace(as_large, max_positions=min(config.max_positions, _DEFAULT_CONTEXT))
    setup = plan_loading(checkpoint, Family(as_large, None, ()), measure=measure, **options)
    ops, plan = setup.ops, setup.plan
    size = packed_bytes(as_large, ops.dtype.itemsize, setup.scheme or checkpoint.scheme)
    progress = loading_progress(checkpoint.name, 2 * config.layers)
    with explaining_memory(ops.device), torch.inference_mode(), progress as advance:
        network = load_network(
            config,
            books,
            Weights(checkpoint.weights, ops.device, ops.dtype),
            ops,
            quantizer=make_quantizer(setup.scheme) if setup.scheme else None,
            keep=Arena(size if ops.device.type == "cuda" else 0, ops.device).keep,
            on_layer=advance,
        )
        memory.release_unused(ops.device)
        generator = FrameGenerator(network, repeats, plan.context, plan.chunk_rows)
        generator.warm_up()
    return generator


def _plain_decoder_as_large(config: DecoderConfig, books: Codebooks) -> DecoderConfig:
    """For the memory plan: two feed-forward blocks weigh as much as one of twice the width."""
    return replace(
        config,
        intermediate_size=2 * config.intermediate_size,
        vocab_size=config.vocab_size + 2 * books.count * books.size,
    )


def _small_files(checkpoint: Checkpoint) -> Files:
    return Files(checkpoint.name, Path(checkpoint.tokenizer.name_or_path))


def _read_repeats(files: Files) -> Repeats:
    """The original layout leaves these to its code, whose values are the defaults. null turns them off."""
    saved, usual = files.json("generation_config.json"), Repeats()
    window, limit = saved.get("ras_win_len", usual.window), saved.get("ras_win_max_num_repeat", usual.limit)
    if window is None or limit is None:
        return Repeats(window=0)
    try:
        return Repeats(
            whole_number("ras_win_len", window, 0, 4096),
            whole_number("ras_win_max_num_repeat", limit, 1, 4096),
        )
    except InputError as error:
        raise LoadError(f"In generation_config.json of {files.name}, {error}") from None
