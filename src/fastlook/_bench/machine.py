"""The hardware and the versions that a result was measured on."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import pynvml
import torch

_PACKAGES = ("fastlook", "transformers", "triton", "llguidance")


def hardware(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {
        "cpu": _processor(),
        "cpu_cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        found |= {
            "gpu": card.name,
            "gpu_memory_gib": card.total_memory / 2**30,
            "sm": f"{card.major}{card.minor}",
        }
        with suppress(pynvml.NVMLError):
            found["driver"] = pynvml.nvmlSystemGetDriverVersion()
    return found


def versions() -> dict[str, str | None]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
