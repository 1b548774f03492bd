"""Each prompt's step unpacks a quantized model's matrices. Under load, spare memory holds them instead."""

from fastlook._models.decoder import Decoder
from fastlook._models.layers.experts import Experts
from fastlook._runtime import memory

_CROWD = 8  # sequences in a step


class UnpackedWeights:
    """Like idle prefixes, they change no answer, and go when the cache needs their room."""

    def __init__(self, decoder: Decoder, plan: memory.MemoryPlan) -> None:
        self._ops, self._is_capped = decoder.ops, plan.first_pages == plan.max_pages
        parts = (part for block in decoder.blocks for part in block.parts if not isinstance(part, Experts))
        self._linears = [linear for part in parts for linear in part.linears]
        self._was_tried, self._held = False, 0

    def before_prompt(self, sequences: int) -> None:
        if sequences >= _CROWD and not (self._was_tried or self._is_capped):
            self._was_tried = True
            room = memory.spare_bytes(self._ops.device) // 2  # the rest is for idle prefixes
            self._held = self._ops.keep_unpacked(self._linears, room)

    def make_room(self, size: int) -> None:
        """Before the cache grows by so many bytes, since it must."""
        if self._held and memory.spare_bytes(self._ops.device) < size:
            self._drop()

    def clear(self) -> None:
        """The next crowd brings them back."""
        self._was_tried = False
        if self._held:
            self._drop()

    def _drop(self) -> None:
        self._held = self._ops.keep_unpacked((), 0)
        memory.release_unused(self._ops.device)
