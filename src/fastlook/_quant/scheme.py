"""How a decoder's matrices are stored. Free of torch, so that flags are checked before anything loads."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from fastlook._errors import InputError

Kind = Literal["int8", "int4", "fp8"]
StoredKind = Literal["nf4", "nvfp4"]
Method = Literal["hqq", "gptq", "rtn"]

WHOLE_ROW = -1  # the group size that GPTQ's tools use for one group a row
DEFAULT_INT4_GROUP, NVFP4_GROUP = 64, 16
_METHODS: dict[str, tuple[Method, ...]] = {  # the default comes first
    "int4": ("hqq", "gptq", "rtn"),
    "int8": ("rtn", "gptq"),
    "fp8": ("rtn",),
}


def is_group_size(size: object) -> bool:
    """Whether the kernels can read groups of this many columns."""
    return type(size) is int and (size in (WHOLE_ROW, 32, 64) or (size > 0 and size % 128 == 0))


@dataclass(frozen=True)
class Scheme:
    """Once made, `group_size` is never None: it is a number of columns, or `WHOLE_ROW`."""

    kind: Kind | StoredKind
    group_size: int | None = None
    stored: bool = field(default=False, compare=False)  # some can be read, but not asked for

    def __post_init__(self) -> None:
        if self.stored:
            return
        if self.kind not in get_args(Kind):
            raise InputError(f"Cannot quantize to {self.kind!r}. Choose int8, int4 or fp8.", "quantize")
        if self.group_size is None:
            object.__setattr__(self, "group_size", DEFAULT_INT4_GROUP if self.kind == "int4" else WHOLE_ROW)
        if not is_group_size(self.group_size):
            raise InputError(
                "The group size must be 32, 64, a multiple of 128, or -1 for one group a row, "
                f"not {self.group_size!r}.",
                "group_size",
            )
        if self.kind == "fp8" and self.group_size != WHOLE_ROW:
            raise InputError("fp8 has one scale a row. Leave the group size out.", "group_size")

    def __str__(self) -> str:
        return self.kind if self.group_size == WHOLE_ROW else f"{self.kind} (groups of {self.group_size})"

    @property
    def bits(self) -> int:
        return 8 if self.kind in ("int8", "fp8") else 4

    def group_columns(self, columns: int) -> int:
        """The width of a full group in a matrix of this many columns."""
        return self.group_size if self.group_size and self.group_size != WHOLE_ROW else columns

    def matrix_bytes(self, rows: int, columns: int) -> int:
        """Codes, and four bytes a group: a float16 scale and zero, or a float32 scale."""
        groups = -(-columns // self.group_columns(columns))
        if self.kind == "nvfp4":  # one byte a group, and four a row
            return rows * (columns // 2 + groups + 4)
        return rows * (columns * self.bits // 8 + 4 * groups)

    def choose_method(self, method: str | None) -> Method:
        known = _METHODS[self.kind]
        for candidate in known:
            if method in (None, candidate):
                return candidate
        raise InputError(f"{self.kind} is made with {' or '.join(known)}, not {method!r}.", "method")
