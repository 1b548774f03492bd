"""Launches delta_step.cu and delta_chunks.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Kernel, Launcher

HEAD_DIMS = (32, 64, 128)
_CHUNK = 16
_TIES_BYTES = 2 * 16 * 48 + 128


class Inputs(NamedTuple):
    """What every kernel takes. The first two and `out` have a row for each token."""

    x: Tensor
    gates: Tensor
    parameters: Tensor
    eps: float
    cache: Tensor
    out: Tensor

    def rows(self, start: int, stop: int) -> "Inputs":
        return self._replace(x=self.x[start:stop], gates=self.gates[start:stop], out=self.out[start:stop])


class DeltaKernels:
    def __init__(self, launcher: Launcher, key_heads: int, heads: int, dim: int) -> None:
        self._launcher, self._key_heads, self._heads, self._dim = launcher, key_heads, heads, dim
        shape = {"KEY_HEADS": key_heads, "HEADS": heads, "DIM": dim}
        self.step_kernel = Kernel(Program.of("delta_step.cu", **shape), "delta_step", 4 * dim)
        keys, warps = 2 * _CHUNK * (2 * dim + 16), min(dim // 16, 4)
        self._chunk_bytes = key_heads * keys + heads * (_TIES_BYTES + 32 * dim)
        shared = 4 * (keys + _TIES_BYTES + 512 * warps)
        program = Program.of("delta_chunks.cu", **shape, CHUNK_BYTES=self._chunk_bytes, SHARED_BYTES=shared)
        self._prepare, self._finish = Kernel(program, "prepare", 2 * dim), Kernel(program, "finish", 256)
        # Its few blocks would crowd onto the multiprocessors that `prepare` leaves first.
        self.scan_kernel = Kernel(program, "scan", 32 * warps, max(shared, launcher.card.shared_bytes // 2))

    def step(
        self, given: Inputs, rows: int, fields: Tensor, page_table: Tensor, is_piece: bool = False
    ) -> None:
        """For short runs, or a piece of a long one. `fields` are rows LENGTHS to TABLES of a batch's."""
        x, gates, parameters, eps, cache, out = given
        self._launcher(
            self.step_kernel,
            (self._heads, 1 if is_piece else rows),
            *(x, x.stride(0), gates, gates.stride(0), parameters, eps, cache, out, rows, is_piece),
            *fields.unbind(),
            page_table,
            page_table.stride(0),
        )

    def chunks(self, given: Inputs, start: int, pages: Tensor) -> None:
        """For whole pages, the first of which is at place `start` of the sequence whose `pages` these are."""
        x, gates, parameters, eps, cache, out = given
        count, pages, launch = len(x) // _CHUNK, pages[start // _CHUNK :], self._launcher
        chunks = x.new_empty(count, self._chunk_bytes, dtype=torch.uint8)
        arguments = x, x.stride(0), gates, gates.stride(0), parameters, cache, pages, start, chunks
        launch(self._prepare, (self._key_heads, count), *arguments)
        launch(self.scan_kernel, (self._heads, -(-self._dim // 64)), chunks, count, cache, pages, start, out)
        z, octets = x[:, (2 * self._key_heads + self._heads) * self._dim :], out.numel() // 8
        launch(self._finish, (-(-octets // 256),), octets, z, x.stride(0), parameters, eps, out)
