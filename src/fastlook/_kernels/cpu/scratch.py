"""Memory that a kernel uses while it runs. Reusing it saves an allocation and its page faults."""

import threading

import torch


class Scratch(threading.local):
    _floats = 0

    def address(self, floats: int) -> int:
        if floats > self._floats:
            self._tensor = torch.empty(floats, dtype=torch.float32)
            self._floats, self._address = floats, self._tensor.data_ptr()
        return self._address
