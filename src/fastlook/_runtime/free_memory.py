"""How much memory a device has left. Cached files count as free, since the kernel gives them up."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import torch

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_FILES = {  # by controller, which version 2 does not name: limit, use, and the prefix in memory.stat
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated:
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()  # for an integrated GPU, CUDA's own figure has cached files as used
    limits = _cgroup_limits() if device.type == "cpu" else []
    frees, totals = zip((host.available, host.total), *limits, strict=True)
    return min(frees), min(totals)


def _cgroup_limits() -> list[tuple[int, int]]:
    """What is left of each limit on this process, and the limit. A container sees its own at the root."""
    limits = []
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, use_file, prefix = _CGROUP_FILES[controller]
        own = PurePosixPath(name.lstrip("/"))
        for folder in (_CGROUPS / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # it is not mounted, or its limit is "max"
                limit, used = (int((folder / file).read_text()) for file in (limit_file, use_file))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                limits.append((max(limit - used + cached, 0), limit))
    return limits
