"""Chooses the device and the dtype."""

import torch

from fastlook._errors import InputError, LoadError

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


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is not None:
        name = str(dtype).removeprefix("torch.")
        if name not in _DTYPES:
            raise InputError(f'dtype must be "bfloat16", "float16" or "float32", not {dtype!r}.', "dtype")
        return _DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if device.type == "cpu":  # without instructions for it, bfloat16 is many times slower than float32
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    return torch.float16
