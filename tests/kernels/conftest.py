"""Each kernel test runs on the GPU if there is one, and in the emulator if not."""

import shutil

import pytest
import torch

from fastlook._ops.cuda import CudaOps
from tests.kernels.emulator import EmulatedLauncher


@pytest.fixture
def fast_ops():
    def make(dtype):
        if torch.cuda.is_available():
            return CudaOps(torch.device("cuda", 0), dtype)
        if not shutil.which("g++"):
            pytest.skip("needs a CUDA device or g++")
        return CudaOps(torch.device("cpu"), dtype, EmulatedLauncher(dtype))

    torch.manual_seed(0)
    return make
