"""fp8 with a scale for each block of rows and columns, as Qwen publishes it."""

from typing import Any

import torch

from fastlook._checkpoint.quantized.packed import PackedSource, Settings, unsupported
from fastlook._checkpoint.sources import StoredSource
from fastlook._quant.scheme import Scheme, is_group_size
from fastlook._quant.weight import Fp8Weight


def open_fp8(source: StoredSource, settings: Settings) -> PackedSource:
    for key, known in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if (settings.get(key) or known) != known:
            raise unsupported(source, f"fp8 whose {key} is {settings[key]}")
    # Despite its name, codes are multiplied by this tensor.
    return Fp8BlockSource(source, settings.get("weight_block_size"), "weight_scale_inv")


class Fp8BlockSource(PackedSource):
    """Each row takes a copy of its blocks' scales, so that rows can be stacked and split anywhere."""

    def __init__(self, source: StoredSource, block: Any, marker: str) -> None:
        match block:
            case [int(rows), int(columns)] if min(rows, columns) > 0 and is_group_size(columns):
                super().__init__(source, Scheme("fp8", columns, stored=True))
                self.marker, self._block_rows = marker, rows
            case _:
                raise unsupported(source, f"fp8 in blocks of {block or 'no stated size'}")

    def read(self, module: str, rows: int, columns: int, device: torch.device) -> Fp8Weight:
        codes = self.codes(f"{module}.weight", (rows, columns), device, torch.float8_e4m3fn)
        name, blocks = f"{module}.{self.marker}", (-(-rows // self._block_rows), self.groups(columns))
        if not (dtype := self.source.stored(name).dtype).is_floating_point:
            raise unsupported(self.source, f"fp8 whose scales are {dtype}")
        scales = self.source.tensor(name, blocks, device, torch.float32)
        by_row = scales.repeat_interleave(self._block_rows, dim=0)[:rows]
        return Fp8Weight(codes, by_row, self.scheme.group_columns(columns))
