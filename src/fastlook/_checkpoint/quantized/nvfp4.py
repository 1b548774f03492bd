"""NVFP4 and fp8 as ModelOpt and compressed-tensors store them. One checkpoint may mix the two."""

import torch
from torch import Tensor

from fastlook._checkpoint.quantized.packed import PackedSource, Settings, unsupported
from fastlook._checkpoint.sources import StoredSource
from fastlook._quant.scheme import NVFP4_GROUP, Scheme
from fastlook._quant.weight import Fp8Weight, TableWeight, Weight

_NVFP4, _FP8 = {"NVFP4", "W4A16_NVFP4"}, {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"}


def open_modelopt(source: StoredSource, settings: Settings) -> PackedSource:
    settings = settings.get("quantization") or settings
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION" and settings.get("quantized_layers")
    layers = list(settings["quantized_layers"].values()) if is_mixed else [settings]
    algorithms = {str(layer.get("quant_algo")).upper() for layer in layers}
    if unknown := algorithms - _NVFP4 - _FP8:
        raise unsupported(source, f"ModelOpt's {min(unknown)}")
    return Nvfp4Source(source) if algorithms & _NVFP4 else Fp8RowSource(source, Scheme("fp8"))


class Fp8RowSource(PackedSource):
    marker = "weight_scale"

    def read(self, module: str, rows: int, columns: int, device: torch.device) -> Weight:
        codes = self.codes(f"{module}.weight", (rows, columns), device, torch.float8_e4m3fn)
        return Fp8Weight(codes, self._row_scales(f"{module}.weight_scale", rows, device))

    def _row_scales(self, name: str, rows: int, device: torch.device) -> Tensor:
        """One may be stored for the whole matrix."""
        stored = self.source.stored(name)
        shape = tuple(stored.shape) if stored.numel() == 1 or stored.shape == (rows,) else (rows, 1)
        return self.source.tensor(name, shape, device, torch.float32).flatten().expand(rows).contiguous()


class Nvfp4Source(Fp8RowSource):
    def __init__(self, source: StoredSource) -> None:
        super().__init__(source, Scheme("nvfp4", NVFP4_GROUP, stored=True))

    def read(self, module: str, rows: int, columns: int, device: torch.device) -> Weight:
        if self.source.has(f"{module}.pre_quant_scale"):
            raise unsupported(self.source, "ModelOpt's AWQ")
        if self.source.has(name := f"{module}.weight_packed"):
            row_scales = 1 / self._row_scales(f"{module}.weight_global_scale", rows, device)
        elif self.source.stored(name := f"{module}.weight").dtype == torch.uint8:
            row_scales = self._row_scales(f"{module}.weight_scale_2", rows, device)
        else:
            return super().read(module, rows, columns, device)
        codes = self.codes(name, (rows, columns // 2), device, torch.uint8)
        shape = rows, columns // NVFP4_GROUP
        scales = self.codes(f"{module}.weight_scale", shape, device, torch.float8_e4m3fn)
        return TableWeight(codes, scales, NVFP4_GROUP, row_scales)
