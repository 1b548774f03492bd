"""Chooses the device and the dtype."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from fastlook._errors import InputError, LoadError
from fastlook._kernels.cpu.processor import obstacle_to_cpu_kernels

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
}


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(
            f'device must be like "cuda", "cuda:1" or "cpu", not {device!r}.', "device"
        ) from None
    if chosen.type == "cpu":
        return chosen
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == chosen.type else 0
    if (chosen.index or 0) >= count:
        raise LoadError(f'There is no {chosen}: PyTorch sees {count} such devices. Try device="cpu".')
    return (
        chosen
        if chosen.index is not None
        else torch.device(chosen.type, torch.accelerator.current_device_index())
    )


@contextmanager
def starting_meanwhile(device: str | torch.device | None) -> Iterator[None]:
    """Starts CUDA on another thread, since that takes a third of a second in which Python has other work."""

    def start() -> None:
        with suppress(Exception):  # the caller meets any error again, when it chooses its device
            chosen = torch.device("cuda" if device is None else device)
            if chosen.type == "cuda" and torch.version.cuda:
                from cuda.bindings import driver  # PyTorch's own calls would hold the interpreter

                driver.cuInit(0)
                driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(chosen.index or 0)[1])

    if torch.cuda.is_initialized():  # and only this thread knows which device is current
        yield
        return
    thread = threading.Thread(target=start, name="fastlook-start")
    thread.start()
    try:
        yield
    finally:
        thread.join()


def choose_dtype(
    dtype: str | torch.dtype | None, device: torch.device, for_kernels: bool = False
) -> torch.dtype:
    """`for_kernels` says that fastlook's own kernels will run the model, where they can."""
    if dtype is not None:
        name = str(dtype).removeprefix("torch.")
        if name not in _DTYPES:
            raise InputError(f'dtype must be "bfloat16", "float16" or "float32", not {dtype!r}.', "dtype")
        return _DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if device.type == "cpu":
        # The kernels read half the bytes in bfloat16, and compute in float32 where they must. PyTorch's own
        # bfloat16 is many times slower than its float32 on a processor without instructions for it.
        is_fast = torch.cpu._is_avx512_bf16_supported() or (for_kernels and not obstacle_to_cpu_kernels())
        return torch.bfloat16 if is_fast else torch.float32
    return torch.float16
