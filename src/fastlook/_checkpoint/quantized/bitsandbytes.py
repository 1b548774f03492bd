"""bitsandbytes' nf4: the flattened matrix in blocks, whose scales may be quantized in turn."""

import json
import math

import torch
from torch import Tensor

from fastlook._checkpoint.quantized.packed import PackedSource, Settings, unsupported
from fastlook._checkpoint.sources import StoredSource
from fastlook._errors import LoadError
from fastlook._quant.scheme import Scheme, is_group_size
from fastlook._quant.weight import TableWeight, Weight


class Nf4Source(PackedSource):
    marker = "weight.absmax"

    def __init__(self, source: StoredSource, settings: Settings) -> None:
        if not (settings.get("load_in_4bit") or settings.get("_load_in_4bit")):
            raise unsupported(source, "8-bit bitsandbytes")
        if (kind := settings.get("bnb_4bit_quant_type", "fp4")) != "nf4":
            raise unsupported(source, f"bitsandbytes' {kind}")
        super().__init__(source, Scheme("nf4", 64, stored=True))

    def read(self, module: str, rows: int, columns: int, device: torch.device) -> Weight:
        name, count = f"{module}.weight", rows * columns
        block, nested_block, offset = self._state(name, [rows, columns])
        dtype = self.source.stored(name).dtype  # for FSDP, the bytes may be labelled as any type
        codes = self.source.tensor(name, (-(-count // 2) // dtype.itemsize, 1), device, dtype)
        codes = codes.flatten().view(torch.uint8)
        codes = codes >> 4 | codes << 4  # its first code is in the high half
        scales = self._scales(name, -(-count // block), nested_block, offset, device)
        if is_group_size(group := math.gcd(columns, block)):
            scales = scales.repeat_interleave(block // group)[: count // group]
            return TableWeight(codes.view(rows, -1), scales.view(rows, -1), group)
        flat = TableWeight(codes[None], scales[None], block).dequantize()  # blocks run on into the next row
        return flat[0, :count].view(rows, columns)

    def _state(self, name: str, shape: list[int]) -> tuple[int, int, float]:
        """The weights that share a scale, the scales that share one (or 0), and what is added to those."""
        stored = self.source.stored(f"{name}.quant_state.bitsandbytes__nf4")
        try:
            state = json.loads(bytes(stored.tolist()))
            block, nested = int(state["blocksize"]), int(state.get("nested_blocksize", 0))
            if state["shape"] == shape and block > 0 and nested >= 0:
                return block, nested, float(state["nested_offset"]) if nested else 0
        except (ValueError, TypeError, KeyError):
            pass
        raise LoadError(
            f"The quant_state of {name!r} in {self.source.label} does not describe a matrix of {shape}. "
            "Check that the weights and config.json belong to the same model."
        )

    def _scales(self, name: str, count: int, block: int, offset: float, device: torch.device) -> Tensor:
        if not block:
            return self.codes(f"{name}.absmax", (count,), device, torch.float32)
        codes = self.codes(f"{name}.absmax", (count,), device, torch.uint8)
        values = self.source.tensor(f"{name}.nested_quant_map", (256,), device, torch.float32)
        scales = self.source.tensor(f"{name}.nested_absmax", (-(-count // block),), device, torch.float32)
        return values[codes.int()] * scales.repeat_interleave(block)[:count] + offset
