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
    """Each row takes a copy of its blocks' scales, so that rows can be stacked and split anywhere.

    Experts that are fused in a tensor `<module>` are served as one tall matrix, `<module>.weight`.
    """

    def __init__(self, source: StoredSource, block: Any, marker: str) -> None:
        match block:
            case [int(rows), int(columns)] if min(rows, columns) > 0 and is_group_size(columns):
                super().__init__(source, Scheme("fp8", columns, stored=True))
                self.marker, self._block_rows = marker, rows
            case _:
                raise unsupported(source, f"fp8 in blocks of {block or 'no stated size'}")

    def _is_fused(self, module: str) -> bool:
        return module.endswith("_proj") and self.source.has(module + self.marker.removeprefix("weight"))

    def _is_packed(self, name: str) -> bool:
        return super()._is_packed(name) or (
            name.endswith(".weight") and self._is_fused(name.removesuffix(".weight"))
        )

    def has(self, name: str) -> bool:
        return super().has(name) and not self._is_fused(name)

    def read(self, module: str, rows: int, columns: int, device: torch.device) -> Fp8Weight:
        if not self._is_fused(module):
            return self._read(f"{module}.weight", (rows, columns), device)
        scope, count = module.rpartition(".")[0], len(self.source.stored(module))
        gate_up, down = (self.source.stored(f"{scope}.{kind}_proj").shape for kind in ("gate_up", "down"))
        transposed = gate_up[1:] == (down[-1], 2 * down[-2])  # one of the two may be square, and cannot tell
        return self._read(module, (count, rows // count, columns), device, transposed)

    def _read(
        self, name: str, shape: tuple[int, ...], device: torch.device, transposed: bool = False
    ) -> Fp8Weight:
        *experts, rows, columns = shape
        blocks = -(-rows // self._block_rows), self.groups(columns)
        scale_name, order = name + self.marker.removeprefix("weight"), -1 if transposed else 1
        codes = self.codes(name, (*experts, *(rows, columns)[::order]), device, torch.float8_e4m3fn)
        if not (dtype := self.source.stored(scale_name).dtype).is_floating_point:
            raise unsupported(self.source, f"fp8 whose scales are {dtype}")
        scales = self.source.tensor(scale_name, (*experts, *blocks[::order]), device, torch.float32)
        if transposed:
            codes, scales = codes.mT.contiguous(), scales.mT
        by_row = scales.repeat_interleave(self._block_rows, dim=-2)[..., :rows, :].flatten(0, -2)
        return Fp8Weight(codes.flatten(0, -2), by_row.contiguous(), self.scheme.group_columns(columns))
