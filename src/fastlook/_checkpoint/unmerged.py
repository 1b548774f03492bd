"""Adapters that stay apart from the weights, so that each request can choose its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from fastlook._checkpoint import adapters
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.files import Location, locate
from fastlook._errors import LoadError

_MERGE = "Merge it instead, with adapter= or --adapter."


class Adapter(ABC):
    rank: int  # the largest of any layer

    @abstractmethod
    def factors(self, name: str, shape: tuple[int, int]) -> tuple[Tensor, Tensor] | None:
        """Up [rows, rank] and down [rank, columns], whose product it adds to the matrix of that name."""


class SavedAdapter(Adapter):
    def __init__(self, location: Location, base: Checkpoint, may_change: Callable[[str], bool]) -> None:
        files = locate(location, needs_tokenizer=False)
        self._label = f"The adapter {files.name}"
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        for name, update in adapters.read_updates(files, adapters.read_settings(files), base).items():
            if not may_change(name):
                raise LoadError(
                    f"{self._label} changes {name!r}. An unmerged adapter may change the decoder's "
                    f"projections, and not the tower, embeddings, head, routers or routed experts. {_MERGE}"
                )
            if update.lengths is not None:
                raise LoadError(f"{self._label} uses DoRA, which cannot stay unmerged. {_MERGE}")
            if update.replacement is not None or update.up is None or update.down is None:
                raise LoadError(f"{self._label} replaces {name!r}, so it cannot stay unmerged. {_MERGE}")
            self._factors[name] = update.up.float() * update.scale, update.down
            if not all(factor.isfinite().all() for factor in self._factors[name]):
                raise LoadError(f"{self._label} holds NaN or infinity for {name!r}. Train or save it again.")
        if adapters.with_its_tokenizer(base, files).chat_template != base.chat_template:
            raise LoadError(
                f"{self._label} has a chat template of its own, and unmerged adapters share the model's. "
                f"{_MERGE} Or remove its tokenizer's files."
            )
        self.rank = max(len(down) for _, down in self._factors.values())

    def factors(self, name: str, shape: tuple[int, int]) -> tuple[Tensor, Tensor] | None:
        found = self._factors.get(name)
        if found and (own := (len(found[0]), found[1].shape[1])) != shape:
            raise LoadError(
                f"{self._label} updates {name!r} as a {list(own)} matrix, but it has shape {list(shape)}. "
                "The adapter was trained on another model."
            )
        return found
