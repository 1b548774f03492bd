"""Device memory that grows and shrinks without moving, so that CUDA graphs may point into it."""

from importlib.util import find_spec
from typing import Any

import torch

from fastlook._kernels.compiler import checked


def has_virtual_memory(device: torch.device) -> bool:
    if (
        device.type != "cuda"
        or not torch.version.cuda
        or not (find_spec("cuda") and find_spec("cuda.bindings"))
    ):
        return False
    from cuda.bindings import driver

    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    return bool(checked(driver.cuDeviceGetAttribute(attribute, checked(driver.cuDeviceGet(device.index)))))


class VirtualBuffer:
    """A range of addresses whose start has memory behind it. `torch.as_tensor` views all of it."""

    def __init__(self, most: int, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._ends = driver, [0]  # of each piece that is mapped
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granule = checked(driver.cuMemGetAllocationGranularity(self._kind, least))
        self._most = self._rounded(most)
        self._start = int(checked(driver.cuMemAddressReserve(self._most, 0, 0, 0)))
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (most,), "typestr": "|u1", "data": (self._start, False), "version": 2
        }  # fmt: skip

    def __del__(self) -> None:
        self.resize(0)
        self._driver.cuMemAddressFree(self._start, self._most)

    def resize(self, size: int) -> None:
        """No kernel may still be using what it gives up."""
        driver, ends, size = self._driver, self._ends, self._rounded(size)
        while len(ends) > 1 and ends[-2] >= size:
            driver.cuMemUnmap(self._start + ends[-2], ends[-1] - ends[-2])
            ends.pop()
        if (more := size - ends[-1]) > 0:
            status, memory = driver.cuMemCreate(more, self._kind, 0)
            if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise torch.OutOfMemoryError("There is no memory for a larger cache.")
            checked(driver.cuMemMap(self._start + ends[-1], more, 0, checked((status, memory)), 0))
            checked(driver.cuMemRelease(memory))  # it lasts for as long as it is mapped
            ends.append(size)
            checked(driver.cuMemSetAccess(self._start + size - more, more, [self._access], 1))

    def _rounded(self, size: int) -> int:
        return -(-size // self._granule) * self._granule
