"""Plans the kernels of a mixture of experts: routing.cu and the three expert_*.cu."""

from enum import IntEnum
from typing import NamedTuple

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Card, Kernel
from fastlook._kernels.linear import box_kernel
from fastlook._kernels.packing import Format
from fastlook._kernels.rowwise import ACTIVATIONS

MOST_TOP = 31  # a warp holds a row's slots
ROUTING_THREADS, ROUTER_FEATURES = 256, 4
_RESERVED_PER_BLOCK = 1024
_MOST_ROWS = 4  # for expert_rows.cu, which reads an expert again for each row that uses it
_BOX_ROWS = 128
# Measured on an H100. A card with less shared memory gets fewer stages.
_UP_WARPS, _UP_STAGES, _DOWN_STAGES = 8, 2, 3
_GROUP_WARPS, _GROUP_STAGES, _GROUP_BLOCKS = 8, 4, 2


class Shared(IntEnum):
    NONE = 0
    AS_SLOT = 1
    APART = 2


class Stack(NamedTuple):
    """One expert's matrix."""

    format: Format
    rows: int
    columns: int
    group: int

    @property
    def steps(self) -> int:
        return -(-self.columns // self.format.step_columns)

    @property
    def stage_bytes(self) -> int:
        """One step of a tile."""
        return 2048 + (64 * self.format.step_columns // self.group if self.group else 0)


class Layer(NamedTuple):
    count: int  # type: ignore[assignment]
    top: int
    renormalize: bool
    activation: str
    shared: Shared
    logits: int
    gate_up: Stack
    down: Stack

    @property
    def slots(self) -> int:
        return self.top + (self.shared == Shared.AS_SLOT)


class Plan(NamedTuple):
    router: Kernel
    choose: Kernel
    group: Kernel
    combine: Kernel
    rows: tuple[Kernel, ...]  # gate and up, then down
    groups: tuple[Kernel, ...]  # the same for more rows,
    boxes: Kernel | None  # unless this does both
    most_rows: int
    job_rows: int


def plan_experts(card: Card, layer: Layer) -> Plan:
    room = card.shared_bytes - _RESERVED_PER_BLOCK
    is_roomy = card.shared_bytes > 128 * 1024
    widest = max(layer.gate_up.format.step_columns, layer.down.format.step_columns)
    has_boxes = card.architecture == 90 and layer.gate_up.format == layer.down.format == Format.DENSE
    job_rows = _BOX_ROWS if has_boxes else min(64, (8192 if is_roomy else 4096) // widest)
    routing = {"EXPERTS": layer.count, "TOP": layer.top, "RENORMALIZE": layer.renormalize}
    routing |= {"SHARED": layer.shared, "LOGITS": layer.logits}

    def kernel(name: str, down: bool, warps: int, size: int, blocks: int, **more: int) -> Kernel:
        stack = layer.down if down else layer.gate_up
        matrix = {"FORMAT": stack.format, "N": stack.rows, "K": stack.columns, "GROUP": stack.group}
        more |= {"DOWN": down, "ACTIVATION": ACTIVATIONS.index(layer.activation), "WARPS": warps}
        program = Program.of(
            f"{name}.cu", **routing, **matrix, **more, SHARED_BYTES=size, BLOCKS_PER_SM=blocks
        )
        return Kernel(program, name, 32 * warps, size)

    def for_rows(stack: Stack, down: bool) -> Kernel:
        warps = layer.slots if down else min(_UP_WARPS, stack.steps)
        turns = stack.steps if down else -(-stack.steps // warps)
        fixed = warps * (turns * 2 * stack.format.step_columns + 64) + 32 * 8
        fitting = max((room - fixed) // (warps * stack.stage_bytes), 1)
        stages = min(_DOWN_STAGES if down else _UP_STAGES, turns, fitting)
        size = fixed + warps * stages * stack.stage_bytes
        # 64 registers a thread let all blocks of both launches run at once. Groups of 32 need more.
        blocks = max((24 if stack.group == 32 else 32) // warps, 1)
        return kernel("expert_rows", down, warps, size, blocks, STAGES=stages)

    def for_groups(stack: Stack, down: bool) -> Kernel:
        stage = _GROUP_WARPS * stack.stage_bytes + job_rows * 2 * stack.format.step_columns
        share = card.shared_bytes // (_GROUP_BLOCKS if is_roomy else 1) - _RESERVED_PER_BLOCK
        stages = max(min(_GROUP_STAGES, (share - 4 * job_rows) // stage), 2)
        size = min(stages, stack.steps) * stage + 4 * job_rows
        more = {"STAGES": stages, "JOB_ROWS": job_rows}
        return kernel("expert_groups", down, _GROUP_WARPS, size, _GROUP_BLOCKS, **more)

    sizes = {"HIDDEN": layer.down.rows, "WIDTH": layer.down.columns}
    small = Program.of("routing.cu", **routing, HIDDEN=layer.down.rows, JOB_ROWS=job_rows)
    rows = for_rows(layer.gate_up, False), for_rows(layer.down, True)
    return Plan(
        Kernel(small, "router", ROUTING_THREADS, ROUTING_THREADS // 32 * (ROUTER_FEATURES + 1) * 4),
        Kernel(small, "choose_experts", ROUTING_THREADS),
        Kernel(small, "group_pairs", 1024),
        Kernel(small, "combine", ROUTING_THREADS),
        rows,
        () if has_boxes else (for_groups(layer.gate_up, False), for_groups(layer.down, True)),
        box_kernel("expert_boxes", layer.activation, **routing, **sizes) if has_boxes else None,
        _MOST_ROWS if max(each.shared_bytes for each in rows) <= room else 0,
        job_rows,
    )
