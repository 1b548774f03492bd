"""Writes a checkpoint's folder so that it appears whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fastlook._errors import InputError

SHARD_BYTES = 2 * 2**30  # what the host holds at once


def check_destination(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} already exists, and is left as it is. Name a new folder, or remove it.", "out"
        )
    if os.path.ismount(out.resolve()) or out.resolve() == Path.cwd():
        raise InputError(f"{out} is in use, and cannot be replaced. Name a new folder inside it.", "out")


@contextmanager
def new_folder(out: Path, needed_bytes: int) -> Iterator[Path]:
    """A hidden folder beside `out`, which takes its name once everything in it is on the disk."""
    check_destination(out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(out.parent).free) < needed_bytes:
        raise InputError(
            f"The model needs {needed_bytes / 2**30:.1f} GiB, and {out.parent} has "
            f"{free / 2**30:.1f} GiB free. Make room, or name a folder on another disk.",
            "out",
        )
    staging = out.with_name(f".{out.name[:50]}.partial-{secrets.token_hex(4)}")
    staging.mkdir()
    try:
        yield staging
        for path in (*staging.iterdir(), staging):
            _sync(path)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    try:
        staging.rename(out)  # replaces an empty folder, and nothing else
    except OSError as error:
        raise InputError(
            f"The model could not be moved to {out} ({error.strerror}). It is complete, in {staging}.", "out"
        ) from error
    _sync(out.parent)


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """safetensors files under transformers' names: one, or several and their index."""
    written: list[tuple[Path, list[str]]] = []
    total = 0
    for shard in _shards(tensors):
        path = folder / f"{len(written)}.safetensors"
        path.touch()
        usual_mode = path.stat().st_mode
        try:
            save_file(shard, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"The weights cannot be written beside {folder.parent}: {error}") from error
        path.chmod(usual_mode)  # safetensors leaves its files to their owner alone
        written.append((path, list(shard)))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(written) == 1:
        written[0][0].rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(written, 1):
        file = f"model-{number:05}-of-{len(written):05}.safetensors"
        path.rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    held = 0
    for name, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, held = {}, 0
        # safetensors refuses tensors that share memory.
        shard[name] = tensor.to("cpu", copy=True).contiguous()
        held += tensor.nbytes
    yield shard


def _sync(path: Path) -> None:
    if os.name == "posix":  # elsewhere a folder cannot be opened
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
