"""Writes one kernel as LLVM text: its arguments, loops, variables and parallel parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from fastlook._kernels.cpu.processor import Processor
from fastlook._kernels.cpu.values import Operand, Pointer, Value, constant


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, code: "Code", first: Value) -> None:
        self._place, self._lanes = code.buffer(first.kind, first.lanes), first.lanes
        self.value = first

    @property
    def value(self) -> Value:
        return self._place.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._place.store(value)


class Code:
    """A Python `for` over `range`, `spans` or `tasks` runs its body once, to write the loop's."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.lanes = processor.lanes
        self.parameters: dict[str, str] = {}  # name to LLVM type, in the order of the call
        self._module: dict[str, None] = {}
        self._buffers: list[str] = []
        self._lines: list[str] = []
        self._numbers = count()
        self.threads = self.integer("threads")

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.emit(f"{name} = {instruction}")
        return name

    def declare(self, declaration: str) -> None:
        self._module[declaration] = None

    def finish(self, name: str) -> str:
        parameters = ", ".join(f"{kind} %{name}" for name, kind in self.parameters.items())
        self._define(f"void @{name}({parameters})")
        return "\n".join(self._module)

    def _define(self, signature: str) -> None:
        self.declare(
            "\n".join([f"define {signature} nounwind {{", *self._buffers, *self._lines, "ret void }"])
        )

    # Arguments and storage

    def pointer(self, name: str, kind: str) -> Pointer:
        self.parameters[name] = "ptr"
        return Pointer(self, f"%{name}", kind)

    def integer(self, name: str) -> Value:
        self.parameters[name] = "i64"
        return Value(self, f"%{name}", "i64")

    def buffer(self, kind: str, length: int) -> Pointer:
        """On the stack of the thread that runs this part."""
        name = f"%v{next(self._numbers)}"
        self._buffers.append(f"{name} = alloca [{length} x {kind}], align 64")
        return Pointer(self, name, kind)

    def floats(self, number: float) -> Value:
        return constant(self, number, "float").repeat(self.lanes)

    def index(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else constant(self, number, "i64")

    def variable(self, first: Value) -> Variable:
        return Variable(self, first)

    # Control

    @contextmanager
    def when(self, condition: Value, repeat_from: str | None = None) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        self.emit(f"br {condition}, label %{label}, label %after{label}\n{label}:")
        yield
        self.emit(f"br label %{repeat_from or f'after{label}'}\nafter{label}:")

    def _mark(self) -> str:
        label = f"b{next(self._numbers)}"
        self.emit(f"br label %{label}\n{label}:")
        return label

    def range(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        counter = self.variable(self.index(start))
        top = self._mark()
        index = counter.value
        with self.when(index < stop, repeat_from=top):
            yield index
            counter.value = index + step

    def spans(self, length: int, step: int | None = None) -> Iterator[tuple[Value, int]]:
        """The start and size of each vector of `length` numbers: a loop, then a short one if need be."""
        step = step or self.lanes
        whole = length // step * step
        for start in self.range(0, whole, step) if whole else ():
            yield start, step
        if whole < length:
            yield self.index(whole), length - whole

    def tasks(self, total: Value) -> Iterator[Value]:
        """A loop whose turns the threads take as they come free. It sees no outer value but arguments."""
        shared = {**self.parameters, "tasks": "i64"}
        frame = self.buffer("i64", len(shared) + 16)
        for slot, (name, kind) in enumerate(self.parameters.items()):
            self.emit(f"store {kind} %{name}, ptr {(frame + slot).name}")
        (frame + len(self.parameters)).store(total)
        counter_slot = len(shared) + 8  # in a cache line of its own
        (frame + counter_slot).store(self.index(0))

        outer, body = (self._buffers, self._lines), f"@part{next(self._numbers)}"
        self._buffers, self._lines, inner = [], [], Pointer(self, "%frame", "i64")
        for slot, (name, kind) in enumerate(shared.items()):
            self.emit(f"%{name} = load {kind}, ptr {(inner + slot).name}")
        top = self._mark()
        taken = self.assign(f"atomicrmw add ptr {(inner + counter_slot).name}, i64 1 monotonic")
        task = Value(self, taken, "i64")
        with self.when(task < Value(self, "%tasks", "i64"), repeat_from=top):
            yield task
        self._define(f"internal void {body}(ptr %frame) noinline")
        self._buffers, self._lines = outer

        workers = self.threads.at_most(total)
        with self.when(workers < 2):
            self.emit(f"call void {body}(ptr {frame.name})")
        with self.when(workers > 1):
            self._fork(body, frame)

    def _fork(self, body: str, frame: Pointer) -> None:
        """Always the whole team: GNU's OpenMP ends the threads that a smaller one leaves out."""
        fork = f"@{self.processor.fork}"
        if "GOMP" in fork:
            self.declare(f"declare void {fork}(ptr, ptr, i32, i32)")
            team = self.threads.cast("trunc", "i32")
            self.emit(f"call void {fork}(ptr {body}, ptr {frame.name}, {team}, i32 0)")
            return
        self.declare(f"declare void {fork}(ptr, i32, ptr, ...)")
        self.declare("@place = internal global { i32, i32, i32, i32, ptr } zeroinitializer")
        signature = f"internal void {body}.outlined(ptr %thread, ptr %bound, ptr %frame)"
        self.declare(f"define {signature} nounwind {{\ncall void {body}(ptr %frame)\nret void }}")
        self.emit(
            f"call void (ptr, i32, ptr, ...) {fork}(ptr @place, i32 1, ptr {body}.outlined, ptr {frame.name})"
        )
