"""Picks the fastest operations that a device can run."""

import torch

from fastlook._ops.reference import Ops


def choose_ops(device: torch.device, dtype: torch.dtype) -> Ops:
    return Ops(device, dtype)
