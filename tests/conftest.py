import gc
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    # `close` collects garbage, and would each time walk all that imports and earlier tests have made.
    gc.collect()
    gc.freeze()


@pytest.fixture
def interruptible():
    """SIGINT raises KeyboardInterrupt, even where the tests run as a background job, which ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def replayed(monkeypatch):
    """The shape of each step that has come from a CUDA graph."""
    from fastlook._ops.graphs import GraphPool
    from fastlook._runtime.batch import Shape

    shapes, run = [], GraphPool.run

    def watched(pool, key, *rest):
        if isinstance(key, Shape) and pool.find(key):
            shapes.append(key)
        return run(pool, key, *rest)

    monkeypatch.setattr(GraphPool, "run", watched)
    return shapes
