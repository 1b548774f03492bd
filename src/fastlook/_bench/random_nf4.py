"""A preset as bitsandbytes would store it. fastlook reads nf4, but has no other reason to make it."""

import torch
from torch import Tensor

from fastlook._bench.random_weights import RandomSource
from fastlook._quant.grid import pack_codes
from fastlook._quant.scheme import Scheme
from fastlook._quant.weight import NF4_VALUES, TableWeight, Weight

NF4 = Scheme("nf4", 64, stored=True)
_CHUNK_ROWS = 1024  # few, so that rounding them does not show in peak memory


class RandomNf4Source(RandomSource):
    def has(self, name: str) -> bool:
        return not name.endswith("_proj")  # fused experts would be read in 16 bits

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        dense, group = self.tensor(name, shape, device, dtype), NF4.group_columns(shape[1])
        return to_nf4(dense, group) if "layers." in name and shape[1] % group == 0 else dense


def to_nf4(matrix: Tensor, group: int) -> TableWeight:
    values, codes, scales = torch.tensor(NF4_VALUES, device=matrix.device), [], []
    for rows in matrix.split(_CHUNK_ROWS):
        groups = rows.float().unflatten(1, (-1, group))
        scales.append(groups.abs().amax(-1))
        nearest = torch.bucketize(groups / scales[-1][..., None], (values[:-1] + values[1:]) / 2)
        codes.append(pack_codes(nearest.flatten(1).byte(), 4))
    return TableWeight(torch.cat(codes), torch.cat(scales), group)
