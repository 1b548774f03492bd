"""One rank's share of a decoder is a narrower decoder: fewer heads, and a slice of each MLP."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.sources import StoredSource
from fastlook._checkpoint.weights import Weights, WeightSource
from fastlook._errors import InputError, LoadError
from fastlook._models.family import Family
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme, is_group_size
from fastlook._quant.weight import Fp8Weight, IntWeight, Quantizer, Weight

_PROJECTION = re.compile(r"layers\.\d+\.(?:self_attn|mlp)\.(\w+)_proj\.(weight|bias)")
_SUMMED = ("o", "down")  # split by columns, so the ranks' products add up; the others are split by rows
_TOKEN_ROWS = 16  # all that a follower reads of the embedding: it never sees a token


def narrow_family(family: Family, size: int) -> Family:
    config = family.decoder
    common = math.gcd(config.heads, config.kv_heads, config.intermediate_size)
    if common % size:
        fitting = ", ".join(str(count) for count in range(1, common + 1) if common % count == 0)
        raise InputError(
            f"tensor_parallel={size} must divide this model's {config.heads} heads, {config.kv_heads} "
            f"key-value heads and MLP width of {config.intermediate_size}. These do: {fitting}.",
            "tensor_parallel",
        )
    narrow = replace(
        config,
        heads=config.heads // size,
        kv_heads=config.kv_heads // size,
        intermediate_size=config.intermediate_size // size,
    )
    return replace(family, decoder=narrow)


def layers_only(family: Family) -> Family:
    """What a follower loads: no tower, embedding or head."""
    return replace(
        family, vision=None, decoder=replace(family.decoder, vocab_size=_TOKEN_ROWS, tied_head=True)
    )


def shard_checkpoint(
    checkpoint: Checkpoint, family: Family, scheme: Scheme | None, rank: int, size: int
) -> Checkpoint:
    """A checkpoint of the narrow decoder, in which `scheme` is already applied."""
    body = family.decoder_weights(Weights(checkpoint.weights, torch.device("cpu"), torch.float32))[0]
    source = _ShardSource(
        checkpoint.weights, body.prefix, make_quantizer(scheme) if scheme else None, rank, size
    )
    return replace(checkpoint, weights=source, scheme=scheme or checkpoint.scheme)


class _ShardSource(WeightSource):
    """Shapes that are asked for are the shard's."""

    def __init__(
        self, source: WeightSource, prefix: str, quantizer: Quantizer | None, rank: int, size: int
    ) -> None:
        self._source, self._prefix, self._quantizer = source, prefix, quantizer
        self._rank, self._size = rank, size

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        if self._rank and name == f"{self._prefix}embed_tokens.weight":
            return torch.zeros(shape, device=device, dtype=dtype)
        kind = self._projection(name)
        if kind is None or (kind in _SUMMED and self._rank == 0):
            return self._source.tensor(name, shape, device, dtype)
        if kind in _SUMMED:  # a bias must enter the sum once
            return torch.zeros(shape, device=device, dtype=dtype)
        whole = self._source.tensor(name, (shape[0] * self._size,), device, dtype)
        return _copy(whole[self._span(shape[0])])

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        kind = self._projection(name)
        if kind is None:
            return self._source.matrix(name, shape, device, dtype)
        rows, columns = shape
        if kind not in _SUMMED:
            whole = self._read(name, (rows * self._size, columns), device, dtype)
            return self._quantized(_take_rows(whole, self._span(rows), device, dtype), device, dtype)
        # A scale may span several ranks' columns, so whole rows are quantized, as one process would.
        whole = self._quantized(self._read(name, (rows, columns * self._size), device, dtype), device, dtype)
        return _take_columns(name, whole, self._span(columns), device, dtype)

    def _projection(self, name: str) -> str | None:
        found = name.startswith(self._prefix) and _PROJECTION.fullmatch(name, len(self._prefix))
        return found[1] if found else None

    def _span(self, length: int) -> slice:
        return slice(self._rank * length, (self._rank + 1) * length)

    def _read(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        """A plain matrix stays in its mapped file, so that only the shard is copied."""
        if isinstance(self._source, StoredSource):
            stored = self._source.stored(name)
            if stored.shape == shape and stored.is_floating_point() and stored.element_size() > 1:
                return stored
        return self._source.matrix(name, shape, device, dtype)

    def _quantized(self, weight: Weight, device: torch.device, dtype: torch.dtype) -> Weight:
        if self._quantizer and isinstance(weight, Tensor):
            return self._quantizer(weight.to(device, dtype))
        return weight


def _copy(part: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A view would keep the whole alive."""
    return part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def _take_rows(weight: Weight, span: slice, device: torch.device, dtype: torch.dtype) -> Weight:
    if isinstance(weight, Tensor):
        return _copy(weight[span], device, dtype)
    codes, scales = _copy(weight.codes[span]), _copy(weight.scales[span])
    if isinstance(weight, Fp8Weight):
        return Fp8Weight(codes, scales)
    return replace(weight, codes=codes, scales=scales, zeros=_copy(weight.zeros[span]))


def _take_columns(name: str, weight: Weight, span: slice, device: torch.device, dtype: torch.dtype) -> Weight:
    if isinstance(weight, Tensor):
        return _copy(weight[:, span], device, dtype)
    if isinstance(weight, Fp8Weight):
        return Fp8Weight(_copy(weight.codes[:, span]), weight.scales)
    if weight.order is not None:
        raise LoadError(
            f"{name} is quantized in activation order (desc_act), so its groups cannot be split among "
            "ranks. Load the unquantized model with quantize=, or use tensor_parallel=1."
        )
    width, per_byte = span.stop - span.start, 8 // weight.bits
    # Where a shard ends inside a group, smaller groups repeat its scale. The matrix stays the same.
    group = width if weight.group_size >= weight.shape[1] else math.gcd(width, weight.group_size)
    if width % per_byte or not (group == width or is_group_size(group)):
        raise LoadError(
            f"A rank's {width} columns of {name} do not hold whole groups of 32, 64 or 128 weights. "
            'Use another tensor_parallel, or quantize="int8".'
        )
    groups = torch.arange(span.start, span.stop, group, device=weight.codes.device) // weight.group_size
    codes = _copy(weight.codes[:, span.start // per_byte : span.stop // per_byte])
    return IntWeight(codes, weight.scales[:, groups], weight.zeros[:, groups], weight.bits, group)
