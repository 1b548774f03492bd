"""Where a run's checkpoint lies."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastlook._bench.folder import saved_config, write_folder
from fastlook._bench.fresh_process import run_module
from fastlook._bench.presets import PRESETS
from fastlook._bench.settings import Settings
from fastlook._engine.options import DEFAULT_MODEL
from fastlook._errors import InputError, LoadError


@contextmanager
def checkpoint_location(settings: Settings) -> Iterator[str | Path]:
    if settings.preset is None:
        yield settings.loading.get("model", DEFAULT_MODEL)
    elif settings.from_disk:
        yield _saved_preset(settings.preset, settings.from_disk, settings.loading.get("device"))
    else:
        with tempfile.TemporaryDirectory(prefix="fastlook-bench-") as folder:
            write_folder(PRESETS[settings.preset], Path(folder))
            yield Path(folder)


def _saved_preset(name: str, parent: Path, device: str | None) -> Path:
    """Written once. The folder appears under its name only when it is whole."""
    preset, folder = PRESETS[name], parent / name
    if folder.exists():
        config = folder / "config.json"
        if not config.is_file() or json.loads(config.read_bytes()) != saved_config(preset):
            raise InputError(f"{folder} is not this preset. Remove it, or give another folder.", "from_disk")
        return folder
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=parent) as staging:
        draft = Path(staging) / name
        write_folder(preset, draft)
        run_module(
            "fastlook._bench.reference",
            [str(draft), *([device] if device else [])],
            lambda cause: LoadError(f"The weights could not be written under {parent}: {cause}"),
        )
        draft.rename(folder)
    return folder
