"""Several engines behind one address, on Ray Serve.

The command's own process keeps the port, the guards and the log, and passes requests on through a
deployment handle. Ray Serve places the replicas, watches them and replaces those that die.
"""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from fastlook._batch.ray_cluster import connected, share_out
from fastlook._batch.settings import CHECKPOINT_OPTIONS
from fastlook._errors import LoadError
from fastlook._server.replicas.dispatcher import Dispatcher
from fastlook._server.replicas.replica import FAILURE_MARK, Replica
from fastlook._server.settings import Settings

_NEEDS_RAY = "--replicas needs Ray Serve. Install it with: pip install 'fastlook[ray]'"
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


@contextmanager
def deployed(
    address: str, count: int | None, loading: dict[str, Any], settings: Settings, voices: Mapping[str, Any]
) -> Iterator[Dispatcher]:
    """Returns once every replica has loaded."""
    if find_spec("ray") is None:
        raise LoadError(_NEEDS_RAY)
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call during shutdown would start a Ray of its own
    ranks = loading.get("tensor_parallel", 1)
    loading = loading | {
        name: os.path.realpath(loading[name])  # replicas have another working directory
        for name in CHECKPOINT_OPTIONS
        if name in loading and os.path.lexists(loading[name])
    }
    loading["adapters"] = {
        name: os.path.realpath(place) if os.path.lexists(place) else place
        for name, place in loading.get("adapters", {}).items()
    }
    with connected(address, (count or 1) * ranks):
        import ray

        try:
            from ray import serve
        except ImportError:
            raise LoadError(_NEEDS_RAY) from None
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        share = share_out(machines, count and count * ranks, loading.get("device"))
        deployment = serve.deployment(
            Replica,
            num_replicas=max(share.workers // ranks, 1),
            ray_actor_options={"num_gpus": share.gpus_each * ranks, "num_cpus": share.cpus_each * ranks},
            request_router_config=serve.config.RequestRouterConfig(request_router_class=_ROUTER),
            max_ongoing_requests=2**14,  # a replica has its own queue
            max_constructor_retry_count=1,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,  # the front has drained by then
        )
        name, quiet = f"fastlook-{secrets.token_hex(4)}", {"log_level": "ERROR", "enable_access_log": False}
        logging.getLogger("ray.serve").disabled = True  # its errors are raised as well
        serve.start(proxy_location="Disabled", logging_config=quiet)
        try:
            application = deployment.bind(loading, replace(settings, api_key=None), voices)
            try:
                handle = serve.run(application, name=name, route_prefix=None, logging_config=quiet)
            except RuntimeError as error:
                status = serve.status().applications.get(name)
                details = [each.message for each in status.deployments.values()] if status else []
                lines = "\n".join([str(error), *details]).strip().splitlines()
                ours = [line.partition(FAILURE_MARK)[2] for line in lines if FAILURE_MARK in line]
                raise LoadError(f"A replica could not start. {(ours or lines)[-1]}") from None
            with Dispatcher(handle, settings) as dispatcher:
                yield dispatcher
        finally:
            serve.delete(name)
