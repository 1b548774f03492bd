"""Finds the packets that the wanted frames depend on, without decoding any."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, dropwhile
from typing import Any

_REORDERED = 32  # no codec stores a frame further than this from its place in time
_SEEK_SECONDS = 4  # reading packets is cheap, so shorter gaps are read through


@dataclass
class Run:
    """Packets from a keyframe on, which decode by themselves."""

    packets: list[Any] = field(default_factory=list)
    slots: dict[int, list[int]] = field(default_factory=dict)  # by the timestamps that are wanted


class Packets:
    """One video stream's. Times are in its time base, and `check` is called for every packet."""

    def __init__(self, stream: Any, origin: int, check: Callable[[], None]) -> None:
        self._stream, self._origin, self._check = stream, origin, check
        self._second = round(1 / stream.time_base)

    def runs(self, times: Sequence[float]) -> Iterator[Run]:
        """For the frame that shows at each of the rising `times`."""
        run, ahead, packets, seeks = Run(), deque[Any](), self._read(), True
        for slot, time in enumerate(times):
            place = run.packets[-1].pts if run.packets else self._origin
            if seeks and time - place > _SEEK_SECONDS * self._second:
                ahead.clear()
                packets = self._seek(time)
                if run.packets and (first := next(packets, None)) is not None:
                    packets = chain([first], packets)
                    if first.pts <= place:  # keyframes are rarer than samples, so seeking only repeats work
                        seeks, packets = False, _after(place, packets)
            while due := _due(ahead, packets, time, must_start=not run.packets):
                for packet in due:
                    if packet.is_keyframe and packet.pts <= time:
                        if run.slots:
                            yield run
                        run = Run()
                    run.packets.append(packet)
            if recent := [packet.pts for packet in run.packets[-2 * _REORDERED :]]:
                shown = max((pts for pts in recent if pts <= time), default=recent[0])
                run.slots.setdefault(shown, []).append(slot)
        if run.slots:
            yield run

    def _read(self) -> Iterator[Any]:
        """From the next keyframe on."""
        has_started = False
        for packet in self._stream.container.demux(self._stream):
            self._check()
            if packet.pts is None:
                packet.pts = packet.dts
            has_started |= packet.is_keyframe
            if has_started and packet.size and packet.pts is not None:
                yield packet

    def _seek(self, time: float) -> Iterator[Any]:
        """From a keyframe at or before `time`. A container with no index lands only near it."""
        back = 0
        while True:
            self._stream.container.seek(int(time) - back, stream=self._stream)
            first = next(packets := self._read(), None)
            if (first is not None and first.pts <= time) or time - back < self._origin - self._second:
                return packets if first is None else chain([first], packets)
            back = 2 * back or self._second


def _after(pts: int, packets: Iterator[Any]) -> Iterator[Any]:
    next(rest := dropwhile(lambda packet: packet.pts != pts, packets), None)
    return rest


def _due(ahead: deque[Any], packets: Iterator[Any], time: float, must_start: bool) -> list[Any]:
    """Takes the next packets, up to the last in sight that shows by `time`."""
    while len(ahead) < _REORDERED and (not ahead or ahead[-1].dts is None or ahead[-1].dts <= time):
        if (packet := next(packets, None)) is None:
            break
        ahead.append(packet)
    count = max((at + 1 for at, packet in enumerate(ahead) if packet.pts <= time), default=must_start)
    return [ahead.popleft() for _ in range(min(count, len(ahead)))]
