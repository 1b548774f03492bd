"""LLaVA-1.5: one tile through CLIP or SigLIP and a two-layer projector. Its successors build on this."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.weights import Weights
from fastlook._errors import LoadError
from fastlook._media.picture import ImagePlan
from fastlook._models.family import Encoder, Family, Sliced, Vision
from fastlook._models.text_models import read_decoder
from fastlook._models.vision.layers import Projector, load_linear, read_activation
from fastlook._models.vision.pixels import (
    CANVAS_BYTES,
    CLIP_STATISTICS,
    SIGLIP_STATISTICS,
    centre_of,
    check_image_settings,
    pad_into_square,
    read_pixel_settings,
    square,
)
from fastlook._models.vision.tile_tower import TileTower, read_tile_tower
from fastlook._ops.reference import Ops

TOWER_PREFIXES = (
    "vision_tower.vision_model",
    "model.vision_tower.vision_model",
    "vision_tower",
    "model.vision_tower",
)
_TOWERS = ("clip_vision_model", "siglip_vision_model")
_LONGEST_STRIP = 64  # times the short side


class LlavaVision(Vision):
    placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, saved = checkpoint.config, checkpoint.image_config
        kind = config.vision_config.model_type
        if kind not in _TOWERS:
            raise LoadError(
                f"{checkpoint.name} has a {kind!r} vision tower, which is not supported. "
                f"fastlook runs LLaVA with: {', '.join(_TOWERS)}."
            )
        clip = kind == "clip_vision_model"
        self.image_token_id = config.image_token_id
        self.tower = read_tile_tower(config.vision_config, clip, config.vision_feature_layer)
        self.graph_tiles = self.tower.graph_tiles
        siglips = saved.get("image_processor_type", "" if clip else "Siglip").startswith("Siglip")
        self.pixels = read_pixel_settings(saved, SIGLIP_STATISTICS if siglips else CLIP_STATISTICS)
        self.hidden_size: int = config.text_config.hidden_size
        self.tile_tokens = self.tower.tile_rows - (config.vision_feature_select_strategy == "default")
        self._activation = read_activation(config.projector_hidden_act)
        self._biased: bool = config.multimodal_projector_bias
        # In CLIP's and SigLIP's own processors, do_pad only evens out a batch.
        self._pads = bool(saved.get("do_pad")) and saved.get("image_processor_type", "Llava").startswith(
            "Llava"
        )
        size = saved.get("size", self.tower.tile if clip else {})
        self._short_side: int | None = size if isinstance(size, int) else size.get("shortest_edge")
        self.check_settings(checkpoint)

    def check_settings(self, checkpoint: Checkpoint) -> None:
        tile, side = self.tower.tile, max(self._short_side or 0, self.tower.tile)
        check_image_settings(
            checkpoint,
            ("CLIP", "Siglip", "Llava"),
            size=[*square(tile), side, {"shortest_edge": side}],
            crop_size=square(tile),
            do_resize=[True],
            do_center_crop=[True, *([False] if self._short_side is None or self._pads else [])],
        )

    def plan(self, width: int, height: int, max_tokens: int | None, images: int) -> ImagePlan:
        return ImagePlan(self.tile_tokens)

    def tiles(self, ops: Ops, pixels: Tensor, plan: ImagePlan) -> Tensor:
        """uint8 [tiles, side, side, 3]."""
        tile = self.tower.tile
        if self._short_side is None and not self._pads:
            return ops.resize(pixels, tile, tile, self.pixels.filter)[None]
        side = max(self._short_side or tile, tile)
        if self._pads:
            return centre_of(pad_into_square(ops, pixels, side, self.pixels), tile, tile)[None]
        # Only the middle is kept, so a strip's ends go before they are enlarged. Equal ends keep it centred.
        short = min(pixels.shape[:2])
        height, width = (n - max(n - _LONGEST_STRIP * short, 0) // 2 * 2 for n in pixels.shape[:2])
        middle = centre_of(pixels, width, height).contiguous()
        resized = ops.resize(middle, side * width // short, side * height // short, self.pixels.filter)
        return centre_of(resized, tile, tile)[None]

    def shrink(self, ops: Ops, pixels: Tensor, plan: ImagePlan) -> Tensor:
        return self.tiles(ops, pixels, plan)

    def load_arrangement(self, weights: Weights, ops: Ops) -> Callable[[Tensor, Any], Tensor]:
        """From the features of an image's tiles, and its plan, to the rows that the decoder reads."""
        return lambda features, plan: features

    def load(self, weights: Weights, ops: Ops) -> Encoder:
        arrange = self.load_arrangement(weights, ops)
        scope = weights.find(*TOWER_PREFIXES, holding="embeddings.patch_embedding.weight")
        tower = TileTower(self.tower, self.pixels, scope, ops)
        scope = weights.find(
            "multi_modal_projector", "model.multi_modal_projector", holding="linear_1.weight"
        )
        hidden, biased = self.hidden_size, self._biased
        projector = Projector(
            ops,
            load_linear(scope, ops, ["linear_1"], (hidden, self.tower.feature_width), biased=biased),
            self._activation,
            load_linear(scope, ops, ["linear_2"], (hidden, hidden), biased=biased),
        )

        def project(states: Tensor) -> Tensor:
            return projector(states[:, -self.tile_tokens :].flatten(0, 1))

        def encode(images: Sequence[tuple[np.ndarray, ImagePlan]]) -> Sliced[list[Tensor]]:
            tiles = [
                ops.upload(pixels) if pixels.ndim == 4 else self.tiles(ops, ops.place_pixels(pixels), plan)
                for pixels, plan in images
            ]
            features = yield from tower(tiles, project)
            return [arrange(each, plan)[None] for each, (_, plan) in zip(features, images, strict=True)]

        return encode

    def weight_bytes(self, itemsize: int) -> int:
        projector = self.hidden_size * (self.tower.feature_width + self.hidden_size + 2 * self._biased)
        return (self.tower.parameters + projector) * itemsize

    def working_bytes(self, max_tokens: int, itemsize: int) -> int:
        return self.tile_working_bytes(1, itemsize)

    def tile_working_bytes(self, tiles: int, itemsize: int) -> int:
        features = tiles * self.tile_tokens * self.hidden_size * itemsize
        return CANVAS_BYTES + max(self.tower.working_bytes(tiles, itemsize), 3 * features)


def family(checkpoint: Checkpoint, vision: Callable[[Checkpoint], Vision] = LlavaVision) -> Family:
    return Family(
        read_decoder(checkpoint),
        vision(checkpoint),
        body_prefixes=("language_model.model", "model.language_model"),
        head_prefixes=("language_model", ""),
    )
