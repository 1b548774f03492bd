"""Memory that a kernel uses while it runs. Reusing it saves an allocation and its page faults."""

import threading

import torch


class Scratch(threading.local):
    _floats = 0

    def address(self, floats: int) -> int:
        if floats > self._floats:
            self._floats, self._tensor = floats, torch.empty(floats, dtype=torch.float32)
        return self._tensor.data_ptr()
