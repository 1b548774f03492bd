"""AutoAWQ's gemm layout: transposed, with eight rows to a word."""

import torch
from torch import Tensor

from fastlook._checkpoint.quantized.packed import PackedSource, Settings, integer_scheme, unsupported
from fastlook._checkpoint.sources import StoredSource
from fastlook._quant.weight import IntWeight


class AwqSource(PackedSource):
    marker = "qweight"

    def __init__(self, source: StoredSource, settings: Settings) -> None:
        bits = settings.get("bits", settings.get("w_bit", 4))
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if bits != 4:
            raise unsupported(source, f"{bits}-bit AWQ")
        if layout != "gemm" or settings.get("backend") == "llm-awq":
            raise unsupported(source, f"AWQ in the {'llm-awq' if layout == 'gemm' else layout} layout")
        if not settings.get("zero_point", True):
            raise unsupported(source, "AWQ without zero points")
        group_size = settings.get("group_size", settings.get("q_group_size", 128))
        super().__init__(source, integer_scheme(source, "AWQ", bits, group_size))

    def read(self, module: str, rows: int, columns: int, device: torch.device) -> IntWeight:
        def by_row(name: str, count: int) -> Tensor:
            words = self.codes(f"{module}.{name}", (count, self.words(rows)), device, torch.int32)
            # A word holds its four even rows, then its four odd ones.
            halves = self.split_words(words, 8 * words.shape[1]).unflatten(1, (-1, 2, 4))
            return halves.permute(1, 3, 2, 0).flatten(0, 2)[:rows]

        groups = self.groups(columns)
        scales = self.source.tensor(f"{module}.scales", (groups, rows), device, torch.float16)
        return self.assemble(by_row("qweight", columns), scales.T, by_row("qzeros", groups))
