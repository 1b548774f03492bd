"""Image features, computed once and kept while there is room."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor

from fastlook._media.picture import ImagePlan
from fastlook._models.family import ImageEncoder
from fastlook._ops.reference import Ops
from fastlook._prompt.prompt import PlacedImage


class FeatureCache:
    def __init__(self, encoder: ImageEncoder, ops: Ops, depth: int, width: int, max_bytes: int) -> None:
        self.hits = 0
        self.misses = 0
        self._encoder = encoder
        self._ops = ops
        self._depth, self._width = depth, width
        self._max_bytes = max_bytes
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()  # longest unused first

    def get(self, image: PlacedImage) -> Tensor:
        """[depth, tokens, hidden]"""
        if image.key in self._kept:
            self.hits += 1
            self._kept.move_to_end(image.key)
            return self._kept[image.key]
        self.misses += 1
        # Allocated before the tower's temporaries, so that it does not end up in the middle of free memory.
        shape = (self._depth, image.plan.tokens, self._width)
        features = torch.empty(shape, dtype=self._ops.dtype, device=self._ops.device)
        self._kept[image.key] = features.copy_(self.encode(image.picture.pixels, image.plan))
        size = sum(kept.nbytes for kept in self._kept.values())
        while size > self._max_bytes:
            size -= self._kept.popitem(last=False)[1].nbytes
        return features

    def encode(self, pixels: np.ndarray, plan: ImagePlan) -> Tensor:
        return self._encoder(self._ops.place_pixels(pixels), plan)

    def clear(self) -> None:
        self._kept.clear()
