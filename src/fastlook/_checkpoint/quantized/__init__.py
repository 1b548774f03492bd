"""Quantized checkpoints, ours and other tools', read into the one form that the kernels take."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastlook._checkpoint.quantized.awq import AwqSource
from fastlook._checkpoint.quantized.bitsandbytes import Nf4Source
from fastlook._checkpoint.quantized.compressed import open_compressed
from fastlook._checkpoint.quantized.fp8_blocks import open_fp8
from fastlook._checkpoint.quantized.gptq import GptqSource
from fastlook._checkpoint.quantized.nvfp4 import open_modelopt
from fastlook._checkpoint.quantized.packed import PackedSource, Settings, unsupported
from fastlook._checkpoint.quantized.saved import SavedSource
from fastlook._checkpoint.sources import StoredSource
from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError
from fastlook._quant.scheme import Scheme

_FORMATS: dict[str, Callable[[StoredSource, Settings], PackedSource]] = {
    "fastlook": SavedSource,
    "awq": AwqSource,
    "gptq": GptqSource,
    "fp8": open_fp8,
    "compressed-tensors": open_compressed,
    "bitsandbytes": Nf4Source,
    "modelopt": open_modelopt,
}
# Those of early releases.
_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def unpack(
    source: StoredSource, raw_config: Mapping[str, Any], folder: Path
) -> tuple[WeightSource, Scheme | None]:
    """Reads no weights. A checkpoint that is not quantized comes back as it is."""
    settings = _find_settings(raw_config, folder)
    if not settings:
        return source, None
    if not isinstance(settings, dict):
        raise LoadError(f"The quantization settings of {source.label} must be a JSON object.")
    method = str(settings.get("quant_method") or _unnamed_method(settings)).lower()
    if method not in _FORMATS:
        raise unsupported(source, method)
    packed = _FORMATS[method](source, settings)
    return packed, packed.scheme


def _find_settings(raw_config: Mapping[str, Any], folder: Path) -> Any:
    for config in (raw_config, raw_config.get("text_config") or {}):
        if settings := config.get("quantization_config") or config.get("compression_config"):
            return settings
    for file, method in _SETTINGS_FILES.items():
        if (folder / file).is_file():
            try:
                return {"quant_method": method, **json.loads((folder / file).read_bytes())}
            except (OSError, ValueError, TypeError) as error:
                raise LoadError(f"{folder / file} cannot be read as a JSON object: {error}.") from error
    return None


def _unnamed_method(settings: Settings) -> str:
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    return "a method that its config does not name"
