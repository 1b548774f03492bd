"""Packs long-lived weights into one block, so that loading's temporaries leave no holes between them."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 256


class Arena:
    def __init__(self, size: int, device: torch.device) -> None:
        self._free = torch.empty(size, dtype=torch.uint8, device=device)

    def keep(self, value: Any) -> Any:
        """Copies a tensor, or those inside a dataclass, into the block. What no longer fits stays put."""
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{f.name: self.keep(getattr(value, f.name)) for f in fields(value)})
        if not isinstance(value, Tensor) or value.nbytes > len(self._free):
            return value
        kept = self._free[: value.nbytes].view(value.dtype).view(value.shape)
        self._free = self._free[-(-value.nbytes // _ALIGNMENT) * _ALIGNMENT :]
        return kept.copy_(value)
