"""Where the ranks come from: processes that rank 0 starts on its machine, or torchrun."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fastlook._errors import InputError, LoadError
from fastlook._parallel.group import Group

_SECONDS_TO_EXIT = 10


def devices_for(first: torch.device, count: int) -> list[torch.device]:
    """One for each rank on this machine: the CPU, or consecutive GPUs."""
    if first.type == "cpu":
        return [first] * count
    if first.type != "cuda":
        raise InputError(f"tensor_parallel runs on cuda or cpu, not on {first.type}.", "tensor_parallel")
    if first.index + count > torch.cuda.device_count():
        raise LoadError(
            f"{count} ranks need {count} GPUs from {first} on, and PyTorch sees "
            f"{torch.cuda.device_count()} in all. Lower tensor_parallel."
        )
    return [torch.device("cuda", first.index + offset) for offset in range(count)]


def local_group(folder: Path, rank: int, devices: list[torch.device]) -> Group:
    """Ranks on one machine meet in a private folder, which needs no port."""
    return Group(dist.FileStore(str(folder / "store"), -1), rank, len(devices), devices[rank], devices)


class Children:
    """Ranks 1 and up. Each ends when its standard input closes, so none outlives this process."""

    def __init__(self, request: dict[str, Any], devices: list[torch.device]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="fastlook-ranks-"))
        self.group = local_group(self._folder, 0, devices)
        self.group.on_close = self.end
        self.processes: list[subprocess.Popen[bytes]] = []
        environment = {
            "OMP_NUM_THREADS": str(max(torch.get_num_threads() // len(devices), 1)),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            "TQDM_DISABLE": "1",
            "PYTHONWARNINGS": "ignore",  # rank 0 gives the same ones
        }
        shared = {"folder": str(self._folder), "devices": list(map(str, devices)), **request}
        for rank in range(1, len(devices)):
            command = [
                sys.executable,
                "-P",
                "-m",
                "fastlook._engine.ranks",
                json.dumps(shared | {"rank": rank}),
            ]
            # In its own session, since Ctrl-C may be meant only to stop an answer.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, start_new_session=True
            )
            self.processes.append(process)
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        self.group.lose(f"rank {rank} ended with status {process.wait()}")

    def end(self) -> None:
        for process in self.processes:
            assert process.stdin
            process.stdin.close()
        for process in self.processes:
            try:
                process.wait(_SECONDS_TO_EXIT)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def torchrun_group(device: torch.device, size: int) -> Group | None:
    """None unless torchrun started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if (started := int(os.environ["WORLD_SIZE"])) != size:
        raise InputError(
            f"tensor_parallel={size}, but torchrun started {started} processes. Make them equal.",
            "tensor_parallel",
        )
    devices = devices_for(device, int(os.environ["LOCAL_WORLD_SIZE"]))
    store, rank, _ = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"fastlook/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if store.add(f"loads/{rank}", 1) > 1:
        raise LoadError("Under torchrun the other ranks serve one model and then exit. Start it again.")
    return Group(store, rank, size, devices[int(os.environ["LOCAL_RANK"])], devices)
