"""Moves the 4-bit decoder layers of the `hqq` package onto fastlook's kernels. It never imports `hqq`."""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields
from itertools import accumulate, pairwise
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from fastlook._errors import LoadError
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear, LinearSpec
from fastlook._quant.concat import stack_rows
from fastlook._quant.grid import pack_codes
from fastlook._quant.scheme import WHOLE_ROW, Scheme, is_group_size
from fastlook._quant.weight import IntWeight

# The layers that the decoder multiplies as one.
_LINEARS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
_REMEDY = "Quantize every layer of the decoder with BaseQuantizeConfig(nbits=4, group_size=64, axis=1)."


class Int4Linear(nn.Module):
    """Stands in for an `HQQLinear`, for inference. It is some rows of a linear that the engine shares."""

    def __init__(self, ops: Ops, linear: Linear, scheme: Scheme, shape: tuple[int, int], rows: slice) -> None:
        super().__init__()
        self.ops, self.linear, self.scheme = ops, linear, scheme
        self._linear_rows, self.in_features = shape
        self._rows = rows
        self.out_features = rows.stop - rows.start

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, self.in_features).to(self.ops.dtype).contiguous()
        whole = self.ops.linear(
            flat, self.linear, LinearSpec(residual=flat.new_zeros(len(flat), self._linear_rows))
        )
        return whole[:, self._rows].to(x.dtype).contiguous().view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self.scheme}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As an `nn.Linear`, on the host. Otherwise a saved model would lack its matrices."""
        columns = self(torch.eye(self.in_features, dtype=self.ops.dtype, device=self.ops.device))
        if self.linear.bias is not None:
            bias = destination[f"{prefix}bias"] = self.linear.bias[self._rows].to("cpu", copy=True)
            columns -= bias.to(columns.device)
        destination[f"{prefix}weight"] = columns.T.cpu().contiguous()


def is_hqq(module: object) -> bool:
    return any(kind.__name__ == "HQQLinear" for kind in type(module).__mro__)


def _quantized_linears(model: nn.Module, prefix: str, layers: int) -> Iterator[dict[str, Any]]:
    modules = WeakValueDictionary(model.named_modules())  # a layer that is replaced must be freed
    for index in range(layers):
        for names in _LINEARS:
            paths = [f"{prefix}layers.{index}.{name}" for name in names]
            if any(is_hqq(part) or isinstance(part, Int4Linear) for part in map(modules.get, paths)):
                yield {path: model.get_submodule(path) for path in paths}


def _scheme_of(path: str, layer: Any) -> Scheme:
    if isinstance(layer, Int4Linear):
        return layer.scheme
    if not is_hqq(layer):
        raise LoadError(
            f"{path} is not quantized, and fastlook runs it as one with layers that are. {_REMEDY}"
        )
    meta = layer.meta
    columns, group = meta["shape"][1], meta["group_size"]
    size = WHOLE_ROW if group == columns and not is_group_size(group) else group
    is_plain = meta["packing"] == "4bit_u8" and "scale" in meta and "zero" in meta
    if not is_plain or meta["axis"] != 1 or not is_group_size(size) or columns % group:
        raise LoadError(
            f"{path} is an HQQLinear with nbits={meta['nbits']}, group_size={group}, axis={meta['axis']}. "
            "fastlook runs 4 bits on axis 1, with scales on the device, in groups of 32, 64 or a multiple "
            f"of 128 that divide a row. {_REMEDY}"
        )
    return Scheme("int4", size)


def quantization_of(model: nn.Module, prefix: str, layers: int) -> Scheme | None:
    """Checks every layer, so that a model that is refused has not been touched."""
    scheme = None
    for parts in _quantized_linears(model, prefix, layers):
        schemes = {_scheme_of(path, layer) for path, layer in parts.items()}
        if len(schemes) > 1:
            raise LoadError(f"{', '.join(parts)} must have one group size. {_REMEDY}")
        scheme = schemes.pop()
    return scheme


def _read(layer: Any) -> IntWeight:
    """HQQ's bytes hold the first half of a matrix in their high bits, and the second in their low bits."""
    meta, packed = layer.meta, layer.W_q.data.view(torch.uint8)
    rows, columns = meta["shape"]
    codes = pack_codes(torch.cat((packed >> 4, packed & 15)).view(rows, columns), 4)
    scales, zeros = (meta[name].reshape(rows, -1).half() for name in ("scale", "zero"))
    return IntWeight(codes, scales, zeros, 4, meta["group_size"])


def _replace(model: nn.Module, parts: dict[str, Any], ops: Ops) -> None:
    weights = [_read(layer) for layer in parts.values()]
    biases = [layer.bias.detach().to(ops.dtype) for layer in parts.values() if layer.bias is not None]
    stacked = stack_rows(weights)
    linear = ops.prepare(stacked, torch.cat(biases) if biases else None)
    edges = [0, *accumulate(weight.shape[0] for weight in weights)]
    shape = edges[-1], weights[0].shape[1]
    for (path, layer), (start, stop) in zip(parts.items(), pairwise(edges), strict=True):
        model.set_submodule(path, Int4Linear(ops, linear, _scheme_of(path, layer), shape, slice(start, stop)))


def _twin(linear: Linear) -> Linear:
    """The same tensors with empty caches: a kernel that is cached there dies with the Ops that made it."""
    kept = {
        field.name: getattr(linear, field.name)
        for field in fields(linear)
        if field.default_factory is MISSING
    }
    return type(linear)(**kept)


@torch.inference_mode(False)
def replace_in_place(
    model: nn.Module, prefix: str, layers: int, make_ops: Callable[[], Ops]
) -> dict[str, Linear]:
    """One linear at a time. Returns each by the path of its first layer, those of an earlier call too."""
    linears, ops = {}, None
    for parts in _quantized_linears(model, prefix, layers):
        first = next(iter(parts))
        if is_hqq(parts[first]):
            ops = ops or make_ops()
            _replace(model, parts, ops)
        linears[first] = _twin(cast(Int4Linear, model.get_submodule(first)).linear)
    return linears
