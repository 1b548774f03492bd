"""The layout that `fastlook quantize` writes. docs/quantization.md describes it."""

from typing import Any

import torch
from torch import Tensor

from fastlook._checkpoint.quantized.packed import PackedSource, Settings
from fastlook._checkpoint.sources import StoredSource
from fastlook._errors import InputError, LoadError
from fastlook._quant.scheme import Scheme
from fastlook._quant.weight import Fp8Weight, IntWeight, Weight

FORMAT_VERSION = 1


def saved_settings(scheme: Scheme, method: str) -> dict[str, Any]:
    """The `quantization_config` of config.json."""
    return {
        "quant_method": "fastlook",
        "format_version": FORMAT_VERSION,
        "kind": scheme.kind,
        "group_size": scheme.group_size,
        "method": method,
    }


def saved_tensors(name: str, weight: Weight) -> dict[str, Tensor]:
    """The tensors that stand for one weight. Our quantizers never reorder columns."""
    if isinstance(weight, Tensor):
        return {name: weight}
    module = name.removesuffix(".weight")
    tensors = {f"{module}.codes": weight.codes, f"{module}.scales": weight.scales}
    return tensors | {f"{module}.zeros": weight.zeros} if isinstance(weight, IntWeight) else tensors


class SavedSource(PackedSource):
    marker = "codes"

    def __init__(self, source: StoredSource, settings: Settings) -> None:
        version = settings.get("format_version")
        if type(version) is int and version > FORMAT_VERSION:
            raise LoadError(
                f"{source.label} is saved in format {version}, and this fastlook reads formats up to "
                f"{FORMAT_VERSION}. Upgrade fastlook, or run `fastlook quantize` again with this one."
            )
        damaged = LoadError(
            f"The quantization_config in config.json of {source.label} is damaged. "
            "Run `fastlook quantize` again."
        )
        if version != FORMAT_VERSION:
            raise damaged
        try:
            super().__init__(source, Scheme(settings["kind"], settings["group_size"]))
        except (KeyError, InputError) as error:
            raise damaged from error

    def read(self, module: str, rows: int, columns: int, device: torch.device) -> IntWeight | Fp8Weight:
        if self.scheme.kind == "fp8":
            return Fp8Weight(
                self.codes(f"{module}.codes", (rows, columns), device, torch.float8_e4m3fn),
                self.codes(f"{module}.scales", (rows,), device, torch.float32),
            )
        bits, per_group = self.scheme.bits, (rows, self.groups(columns))
        return IntWeight(
            self.codes(f"{module}.codes", (rows, columns * bits // 8), device, torch.uint8),
            self.codes(f"{module}.scales", per_group, device, torch.float16),
            self.codes(f"{module}.zeros", per_group, device, torch.float16),
            bits,
            self.scheme.group_columns(columns),
        )
