"""Runs a list of other kernels, with no Python between them."""

from dataclasses import dataclass

from fastlook._kernels.cpu.code import Code


@dataclass(frozen=True)
class CallList:
    """Each call is a function's address and its arguments. Each of those is two words: the number of an
    input, or 0 for none, and what is added to that input's address.
    """

    inputs: int
    arguments: int  # after the number of threads; a kernel that takes fewer never sees the rest

    def write(self, code: Code) -> None:
        calls, count = code.pointer("calls", "i64"), code.integer("count")
        bases, words = code.buffer("i64", 1 + self.inputs), 2 * (1 + self.arguments)
        for at, base in enumerate([code.index(0), *(code.integer(f"input{i}") for i in range(self.inputs))]):
            (bases + at).store(base)
        for index in code.range(0, count):
            call = calls + index * words
            function, *arguments = (bases[call[at]] + call[at + 1] for at in range(0, words, 2))
            target = code.assign(f"inttoptr {function} to ptr")
            code.emit(f"call void {target}({', '.join(map(str, (code.threads, *arguments)))})")
