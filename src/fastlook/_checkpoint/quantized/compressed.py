"""The compressed-tensors format of llm-compressor: packed integers, fp8 or NVFP4."""

import torch
from torch import Tensor

from fastlook._checkpoint.quantized.fp8_blocks import Fp8BlockSource
from fastlook._checkpoint.quantized.nvfp4 import Fp8RowSource, Nvfp4Source
from fastlook._checkpoint.quantized.packed import PackedSource, Settings, integer_scheme, unsupported
from fastlook._checkpoint.sources import StoredSource
from fastlook._quant.scheme import NVFP4_GROUP, WHOLE_ROW, Scheme
from fastlook._quant.weight import IntWeight

_NAME = "compressed-tensors"


def open_compressed(source: StoredSource, settings: Settings) -> PackedSource:
    if settings.get("transform_config"):
        raise unsupported(source, f"{_NAME} transforms")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported(source, f"{_NAME} {sparsity}")
    groups = (settings.get("config_groups") or {}).values()
    if not groups or not all(isinstance(group, dict) and group.get("weights") for group in groups):
        raise unsupported(source, f"{_NAME} settings that describe no weights")
    first, *others = (_open_group(source, group, settings.get("format")) for group in groups)
    if {type(each) for each in (first, *others)} == {Fp8RowSource, Nvfp4Source}:
        return Nvfp4Source(source)
    if any(vars(other) != vars(first) for other in others):
        raise unsupported(source, f"several {_NAME} schemes at once")
    return first


def _open_group(source: StoredSource, group: Settings, default_layout: str | None) -> PackedSource:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    group_size, symmetric = weights.get("group_size") or WHOLE_ROW, weights.get("symmetric", True)
    strategy = weights.get("strategy") or ("channel" if group_size == WHOLE_ROW else "group")
    layout = group.get("format") or default_layout
    if (kind, bits) == ("float", 8) and layout in ("float-quantized", "naive-quantized"):
        # Activation scales are not read: fastlook scales each row of activations as it comes.
        if symmetric and strategy in ("tensor", "channel"):
            return Fp8RowSource(source, Scheme("fp8"))
        if symmetric and strategy == "block":
            return Fp8BlockSource(source, weights.get("block_structure"), "weight_scale")
    elif (kind, bits, group_size) == ("float", 4, NVFP4_GROUP) and symmetric:
        return Nvfp4Source(source)
    elif kind == "int" and layout == "pack-quantized" and not inputs and strategy in ("group", "channel"):
        scheme = integer_scheme(source, _NAME, bits, group_size if strategy == "group" else WHOLE_ROW)
        return _IntSource(source, scheme, symmetric)
    name = f"w{bits}a{inputs.get('num_bits', 16)}"
    raise unsupported(source, f"{_NAME} {name} ({kind}, {layout}, a scale per {strategy})")


class _IntSource(PackedSource):
    """Signed codes and zeros are packed with half their range added, which is just our unsigned form."""

    marker = "weight_packed"

    def __init__(self, source: StoredSource, scheme: Scheme, symmetric: bool) -> None:
        super().__init__(source, scheme)
        self._symmetric = symmetric

    def read(self, module: str, rows: int, columns: int, device: torch.device) -> IntWeight:
        groups = self.groups(columns)
        words = self.codes(f"{module}.weight_packed", (rows, self.words(columns)), device, torch.int32)
        scales = self.source.tensor(f"{module}.weight_scale", (rows, groups), device, torch.float16)
        zeros = self._zeros(f"{module}.weight_zero_point", rows, groups, device)
        return self.assemble(self.split_words(words, columns), scales, zeros, f"{module}.weight_g_idx")

    def _zeros(self, name: str, rows: int, groups: int, device: torch.device) -> Tensor:
        middle = 2 ** (self.scheme.bits - 1)
        if self._symmetric:
            return torch.full((rows, groups), middle, device=device, dtype=torch.float16)
        if self.source.stored(name).dtype == torch.int8:  # early releases did not pack them
            return self.source.tensor(name, (rows, groups), device, torch.float16) + middle
        return self.split_words(self.codes(name, (self.words(rows), groups), device, torch.int32).T, rows).T
