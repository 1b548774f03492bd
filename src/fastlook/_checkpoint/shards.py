"""Tensors in safetensors and PyTorch files, mapped and read one at a time."""

import pickle
import zipfile
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastlook._checkpoint.files import Files
from fastlook._checkpoint.sources import StoredSource
from fastlook._errors import LoadError

_Shard = tuple[Collection[str], Callable[[str], Tensor]]


class FileSource(StoredSource):
    """A checkpoint's weight files. Nothing is downloaded or opened before it is needed."""

    def __init__(self, files: Files, file: str | None = None) -> None:
        super().__init__(files.name)
        self._files = files
        self._file = file

    def names(self) -> Collection[str]:
        return self._readers.keys() if self._index is None else self._index.keys()

    def has_own_head(self) -> bool:
        """Weights that are missing get their error when they are read."""
        file = self._file or self._files.weight_file()
        return file is not None and self._files.has_shards(file) and super().has_own_head()

    def is_gpt_fast(self) -> bool:
        return (
            self._files.has("model.pth") and self._entry == "model.pth" and self.has("tok_embeddings.weight")
        )

    def _view(self, name: str) -> Tensor:
        return self._readers[name](name)

    @cached_property
    def _entry(self) -> str:
        file = self._file or self._files.weight_file()
        if file is None:
            raise LoadError(
                f"{self.label} has no weights. Expected model.safetensors or pytorch_model.bin, "
                "or shards with their .index.json."
            )
        return file

    @cached_property
    def _index(self) -> dict[str, str] | None:
        return self._files.weight_map(self._entry) if self._entry.endswith(".json") else None

    @cached_property
    def _readers(self) -> dict[str, Callable[[str], Tensor]]:
        """Opens every shard at once, so that a damaged last one is found before the first is loaded."""
        files = [self._entry] if self._index is None else sorted(set(self._index.values()))
        missing = [file for file in files if not self._files.has(file)]
        if missing:
            raise LoadError(
                f"{self.label} lacks {', '.join(missing)}. Download or copy the checkpoint again."
            )
        self._files.fetch(files)
        shards = {file: _open(self._files.folder / file, f"{file} of {self.label}") for file in files}
        index = self._index or dict.fromkeys(shards[files[0]][0] if files else (), self._entry)
        for name, file in index.items():
            if name not in shards[file][0]:
                raise LoadError(f"{file} of {self.label} lacks the tensor {name!r} that its index lists.")
        return {name: shards[file][1] for name, file in index.items()}


def _open(path: Path, label: str) -> _Shard:
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise LoadError(f"{label} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        return _open_safetensors(path, label) if path.suffix == ".safetensors" else _open_pickle(path, label)
    except OSError as error:
        raise LoadError(f"{label} cannot be read: {error}.") from error


def _open_safetensors(path: Path, label: str) -> _Shard:
    try:
        file = safe_open(path, framework="pt")
    except SafetensorError as error:
        raise _damaged(label) from error
    return dict.fromkeys(file.keys()), file.get_tensor


def _open_pickle(path: Path, label: str) -> _Shard:
    try:
        # Files from before PyTorch 1.6 are not archives, and cannot be mapped.
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise LoadError(
            f"{label} is damaged or holds more than tensors, and fastlook runs no code from a checkpoint. "
            "Download it again, or save its tensors as safetensors."
        ) from error
    except Exception as error:  # a damaged pickle can fail in any way
        raise _damaged(label) from error
    if not isinstance(content, Mapping):
        raise LoadError(f"{label} does not hold a state dict of named tensors.")
    tensors = {name: value.detach() for name, value in content.items() if isinstance(value, Tensor)}
    return tensors, tensors.__getitem__


def _damaged(label: str) -> LoadError:
    return LoadError(f"{label} is cut short or damaged. Delete it, and download or copy it again.")
