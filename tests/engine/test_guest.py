"""The library leaves its caller's process as it found it."""

import sys

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import python

PROGRAM = """
import builtins, os, sys, torch, fastlook
import torch._dynamo  # transformers imports it, and it sets a variable of its own

def threads():
    return set(os.listdir("/proc/self/task"))

torch.ones(2**22).sum()
own_threads, environment = threads(), dict(os.environ)
with fastlook.load(sys.argv[1], device="cpu", dtype="float32") as model:
    model.generate("Hi", max_tokens=2)
    assert own_threads <= threads()
assert dict(os.environ) == environment, os.environ.items() ^ environment.items()
for name, module in list(sys.modules.items()):
    if name.startswith("transformers"):
        assert vars(module).get("__builtins__", vars(builtins)) is vars(builtins), name
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_patch_no_ended_thread_and_no_changed_variable():
    python("-c", PROGRAM, tiny_checkpoint("llava"), env={"OMP_NUM_THREADS": "2", "LRU_CACHE_CAPACITY": None})
