"""The layout of AutoGPTQ and GPTQModel: transposed, with several columns to a word."""

import torch

from fastlook._checkpoint.quantized.packed import PackedSource, Settings, integer_scheme, unsupported
from fastlook._checkpoint.sources import StoredSource
from fastlook._quant.weight import IntWeight

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


class GptqSource(PackedSource):
    marker = "qweight"

    def __init__(self, source: StoredSource, settings: Settings) -> None:
        scheme = integer_scheme(source, "GPTQ", settings.get("bits"), settings.get("group_size", 128))
        super().__init__(source, scheme)
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if settings.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise unsupported(source, f"GPTQ in the {layout} layout")
        # A pattern that starts with "-:" only leaves modules unquantized.
        if any(not pattern.startswith("-:") for pattern in settings.get("dynamic") or ()):
            raise unsupported(source, "GPTQ settings that differ between modules ('dynamic')")
        for extra in ("rotation", "adapter"):
            if settings.get(extra):
                raise unsupported(source, f"GPTQModel's {extra}")
        self._zeros_are_one_short = layout == "gptq"

    def read(self, module: str, rows: int, columns: int, device: torch.device) -> IntWeight:
        groups = self.groups(columns)
        codes = self.codes(f"{module}.qweight", (self.words(columns), rows), device, torch.int32)
        zeros = self.codes(f"{module}.qzeros", (groups, self.words(rows)), device, torch.int32)
        scales = self.source.tensor(f"{module}.scales", (groups, rows), device, torch.float16)
        if self._zeros_are_one_short:  # Added word by word: a zero of 0 borrowed from its neighbour.
            zeros = zeros + _ONE_IN_EACH_CODE[self.scheme.bits]
        return self.assemble(
            self.split_words(codes.T, columns), scales.T, self.split_words(zeros, rows).T, f"{module}.g_idx"
        )
