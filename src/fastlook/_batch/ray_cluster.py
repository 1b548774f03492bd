"""Joining a Ray cluster or starting a private one, and sharing it out among workers."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

from fastlook._errors import InputError, LoadError

_LONGEST_LOAD_SECONDS = 24 * 3600  # loading may begin with a download
_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps Ray on loopback on Linux too
}


@dataclass(frozen=True)
class Share:
    workers: int
    gpus_each: int
    cpus_each: int


@contextmanager
def connected(address: str, workers: int | None) -> Iterator[None]:
    # For "auto", Ray takes the address from the environment.
    if "://" in (os.environ.get("RAY_ADDRESS", "") if address == "auto" else address):
        raise InputError(
            f"fastlook does not run over Ray Client, so {'RAY_ADDRESS' if address == 'auto' else '--ray'} "
            "cannot be a URL. Run this command on a machine of the cluster with --ray auto or HOST:PORT, "
            "or send it there: ray job submit -- fastlook ... --ray auto",
            "ray",
        )
    # Ray reads these when it is imported.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        os.environ.update(_LOCAL_ENVIRONMENT)
    try:
        import ray.data
    except ImportError:
        raise LoadError("--ray needs Ray Data. Install it with: pip install 'fastlook[ray]'") from None
    try:
        if address == "local":
            _start_local(workers or 1)
        else:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise LoadError(f"Cannot use Ray at {address}: {error}") from None
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.preserve_order = True
        if address == "local":  # on a shared cluster some workers may never come, so work starts with any
            context.wait_for_min_actors_s = _LONGEST_LOAD_SECONDS
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # its errors are raised as well
        yield
    finally:
        ray.shutdown()


def share_out(resources: list[dict[str, float]], workers: int | None, device: str | None) -> Share:
    """One worker for each GPU, or else for each machine. `resources` has an entry for each machine."""
    gpus = 0 if device == "cpu" else int(sum(machine.get("GPU", 0) for machine in resources))
    if device not in (None, "cpu", "cuda"):
        raise InputError(
            "Ray gives each worker its own GPU, so --device is cpu or cuda with --ray.", "device"
        )
    if gpus or device == "cuda":
        if (workers or 1) > gpus:
            raise InputError(f"Each worker needs a GPU, and Ray has {gpus} for {workers or 1}.", "workers")
        slots = [(machine.get("CPU", 0), machine["GPU"]) for machine in resources if machine.get("GPU")]
        return Share(workers or gpus, 1, min(4, *(int(cpus // count) for cpus, count in slots)))
    cores = [int(machine["CPU"]) for machine in resources if machine.get("CPU", 0) >= 1]
    workers = workers or len(cores) or 1
    for each in range(max(cores, default=0), 0, -1):
        if sum(count // each for count in cores) >= workers:
            return Share(workers, 0, each)
    raise InputError(f"Each worker needs a CPU, and Ray has {sum(cores)} for {workers}.", "workers")


def _start_local(workers: int) -> None:
    import ray
    from ray._private.node import Node
    from ray._private.utils import get_num_cpus

    # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which asks the
    # cloud metadata addresses where it is running. No setting stops that, and Ray Data does not need it.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=max(workers, get_num_cpus()),
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
