"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastlook._checkpoint import hub
from fastlook._checkpoint.pooling import POOLING_FILES
from fastlook._errors import FastlookWarning, LoadError

Location = str | os.PathLike[str]

# In order of preference. Only one is downloaded.
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.pth",
)
_PART_FILES = ("adapter_model.safetensors", "adapter_model.bin", "mm_projector.bin")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_METADATA_FILES = (
    *VOCABULARY_FILES,
    *POOLING_FILES,
    "added_tokens.json",
    "adapter_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "merges.txt",
    "non_lora_trainables.bin",
    "preprocessor_config.json",
    "processor_config.json",
    "quant_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
)
_LISTING_SECONDS, _CHECKING_SECONDS = 30, 5
_HUB_PAGE = re.compile(r"https?://[^/]+/([\w.-]+/[\w.-]+)")


@dataclass(frozen=True)
class Files:
    """A checkpoint whose small files are in `folder`. Weights that are still on the Hub are in `remote`."""

    name: str
    folder: Path
    remote: frozenset[str] = frozenset()

    def has(self, file: str) -> bool:
        return file in self.remote or os.path.isfile(self.folder / file)  # noqa: PTH113 (never raises)

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads those of `files` that are on the Hub and not yet here."""
        wanted = [file for file in files if file in self.remote and not (self.folder / file).exists()]
        if wanted:
            # A snapshot's folder is named after its commit, so the weights match the config.
            with hub.explained(self.name):
                hub.download(self.name, wanted, revision=self.folder.name)

    def text(self, file: str) -> str:
        try:
            return (self.folder / file).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise LoadError(f"{file} of {self.name} cannot be read: {error}") from error

    def json(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        if not self.has(file):
            return {}
        self.fetch([file])
        try:
            content = json.loads(self.text(file))
        except ValueError as error:
            raise LoadError(f"{file} of {self.name} is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise LoadError(f"{file} of {self.name} must hold a JSON object.")
        return content

    def has_image_settings(self) -> bool:
        return self.has("preprocessor_config.json") or "image_processor" in self.json("processor_config.json")

    def weight_file(self) -> str | None:
        """The file that holds the weights, or their index."""
        known = list(filter(self.has, _MODEL_FILES)) or list(filter(self.has, _PART_FILES))
        if known:
            # Converting a model often leaves the old index behind, without its shards.
            return next(filter(self.has_shards, known), known[0])
        # Early GPTQ releases name their one file after its settings.
        here = {path.name for path in self.folder.glob("*.safetensors")}
        others = {file for file in self.remote | here if file.endswith(".safetensors") and "/" not in file}
        return others.pop() if len(others) == 1 and "-of-" not in min(others) else None

    def has_shards(self, file: str) -> bool:
        return not file.endswith(".json") or all(map(self.has, set(self.weight_map(file).values())))

    def weight_map(self, index: str) -> dict[str, str]:
        """The shard that holds each tensor."""
        shards = self.json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise LoadError(f"{index} of {self.name} has no 'weight_map' from tensor names to files.")
        for shard in set(shards.values()):
            if Path(shard).is_absolute() or ".." in Path(shard).parts:
                raise LoadError(f"{index} of {self.name} names {shard!r}, which is outside its folder.")
        return shards


def locate(model: Location, *, needs_tokenizer: bool = True, needs_weights: bool = True) -> Files:
    """Finds a folder or a Hub name. A model that is whole in the cache is used without the network."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise LoadError(f"A model is a Hub name such as 'owner/name', or a folder, not {model!r}.")
    name = os.fspath(model)
    path = os.path.expanduser(name)  # noqa: PTH111 (never raises)
    if os.path.isdir(path):  # noqa: PTH112
        return Files(name, Path(path).absolute())
    if os.path.exists(path):  # noqa: PTH110
        raise LoadError(f"{name!r} is a file. Pass the folder that holds config.json and the weights.")
    if page := _HUB_PAGE.match(name):
        raise LoadError(f"A model cannot be a URL. If this is a Hub page, pass its name: {page[1]!r}.")
    if not isinstance(model, str) or not hub.is_name(name):
        raise LoadError(f"There is no folder {name!r}. Pass a folder, or a Hub name such as 'owner/name'.")
    cached = _cached(name)
    if cached is not None and _is_whole(cached, needs_tokenizer, needs_weights):
        return _completed(cached, needs_tokenizer)
    try:
        return _from_hub(name)
    except LoadError:
        # What is here may be enough; if not, the error will name the file that is missing.
        if cached is not None and cached.weight_file() is not None:
            _warn_of_doubts(cached, _doubts(cached, needs_tokenizer))
            return cached
        raise


def _cached(name: str) -> Files | None:
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "adapter_config.json"):
        path = try_to_load_from_cache(name, file)
        if isinstance(path, str):
            return Files(name, Path(path).parent)
    return None


def _is_whole(files: Files, needs_tokenizer: bool, needs_weights: bool) -> bool:
    """Weights are downloaded last, but another program may have fetched them alone."""
    weights = files.weight_file()
    if needs_weights and (weights is None or not files.has_shards(weights)):
        return False
    config = files.json("config.json")
    sees = "vision_config" in config or "patch_size" in config
    if sees and not files.has_image_settings():
        return False
    return not needs_tokenizer or any(map(files.has, VOCABULARY_FILES))


def _doubts(files: Files, needs_tokenizer: bool) -> list[str]:
    """Files that would change the answers, that the cache lacks, and that the Hub is not known to lack."""
    from huggingface_hub import try_to_load_from_cache

    groups = []  # any one file of a group will do
    if files.has("adapter_config.json"):
        groups.append(["tokenizer_config.json"])
        groups += [["non_lora_trainables.bin"]] if "mm_vision_tower" in files.json("config.json") else []
    if needs_tokenizer:
        groups += [["tokenizer_config.json"], ["generation_config.json"]]
    if needs_tokenizer or files.has("tokenizer_config.json"):
        sees = files.has_image_settings()  # such a model's tokenizer often keeps a text-only template
        if not files.json("processor_config.json" if sees else "tokenizer_config.json").get("chat_template"):
            groups.append(["chat_template.jinja", *(["chat_template.json"] if sees else [])])
    lacking = {file for group in groups if not any(map(files.has, group)) for file in group}
    commit = files.folder.name
    return sorted(
        file for file in lacking if try_to_load_from_cache(files.name, file, revision=commit) is None
    )


def _completed(cached: Files, needs_tokenizer: bool) -> Files:
    """Fetches the small files that another program left out, at the commit that is in the cache."""
    if doubts := _doubts(cached, needs_tokenizer):
        try:
            with hub.explained(cached.name):
                listed = hub.listing(cached.name, _CHECKING_SECONDS)
                absent = [file for file in _METADATA_FILES if not cached.has(file)]
                if wanted := [file for file in absent if file in listed]:
                    hub.download(cached.name, wanted, revision=cached.folder.name)
            hub.note_absent(cached.folder, set(_METADATA_FILES) - listed)
        except LoadError:
            _warn_of_doubts(cached, doubts)
    return cached


def _warn_of_doubts(cached: Files, doubts: Sequence[str]) -> None:
    if doubts:
        warnings.warn(
            f"The cached copy of {cached.name} lacks {', '.join(doubts)}, and the Hub cannot be asked for "
            "them. If the model has such a file, its answers will differ. Load it once with a connection.",
            FastlookWarning,
            stacklevel=2,
        )


def _from_hub(name: str) -> Files:
    with hub.explained(name):
        listed = hub.listing(name, _LISTING_SECONDS)
        wanted = [file for file in _METADATA_FILES if file in listed]
        if not wanted:
            raise LoadError(f"{name} has no config.json. fastlook reads checkpoints in transformers' format.")
        snapshot = hub.download(name, wanted)
    hub.note_absent(snapshot, set(_METADATA_FILES) - listed)
    return Files(name, snapshot, listed)
