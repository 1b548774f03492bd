"""How a model marks its thoughts, and how they are told from its answer.

transformers' `ResponseParser` is not used: in 5.17 it reads only text, so a marker that a model
merely quotes would end its thoughts, and a limit on thoughts needs a state that is cheap to copy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastlook._checkpoint.checkpoint import Checkpoint

SWITCH = "enable_thinking"  # the variable that chat templates read
_SPLIT_BY_DEFAULT = ("qwen3_5", "qwen3_vl_moe", "gemma4")  # other types always gave one text
CALL_TAGS = (("<tool_call>", "</tool_call>"), ("<|tool_call>", "<tool_call|>"))


class Phase(Enum):
    OPENING = auto()  # the model may yet begin to think
    THINKING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class Markers:
    open: str
    close: str
    label: str = ""  # follows `open`, and is no part of the thoughts
    gap: str = ""  # lies between `close` and the answer


_TAGS = Markers("<think>", "</think>", gap="\n\n")
_CHANNEL = Markers("<|channel>", "<channel|>", label="thought\n")


class Thinking:
    """One model's way of thinking. A marker is a token where the vocabulary has one, and else plain text."""

    def __init__(self, checkpoint: "Checkpoint", encode: Callable[[str], list[int]]) -> None:
        template, token_id = (
            checkpoint.chat_template or "",
            checkpoint.tokenizer.backend_tokenizer.token_to_id,
        )
        kinds = (_TAGS, _CHANNEL)
        written = [kind for kind in kinds if kind.open in template or kind.close in template]
        known = [kind for kind in kinds if token_id(kind.close) is not None]
        self.markers = (*written, *known, _TAGS)[0]
        self.open_id: int | None = token_id(self.markers.open)
        self.close_id: int | None = token_id(self.markers.close)
        self.in_template = bool(written) or SWITCH in template
        self.is_possible = self.in_template or bool(known)
        self.splits_by_default = self.is_possible and checkpoint.config.model_type.startswith(
            _SPLIT_BY_DEFAULT
        )
        self.encode = encode

    @cached_property
    def opening_ids(self) -> list[int]:
        return self.encode(self.markers.open + self.markers.label)

    def phase_after(self, text: str, *, prefilled: bool = False) -> Phase:
        """Where a prompt leaves the model. A `prefilled` one may end in the middle of a thought."""
        markers, text = self.markers, text.rstrip()
        if text.endswith(markers.close):
            return Phase.ANSWER
        is_open = text.endswith((markers.open + markers.label).rstrip()) or (
            prefilled and text.rfind(markers.open) > text.rfind(markers.close)
        )
        return Phase.THINKING if is_open else Phase.OPENING

    def closed(self, text: str) -> str:
        """A prompt that leaves no room to think, for templates that always open the thoughts."""
        if self.phase_after(text) is not Phase.THINKING:
            return text
        return text + ("\n" if self.markers.gap else "") + self.markers.close + self.markers.gap


class Splitter:
    """Parts one reply into thoughts and answer, less the markers and the space around them.

    Its fields are immutable, so a shallow copy is independent.
    """

    def __init__(self, thinking: Thinking, phase: Phase) -> None:
        self.phase = phase
        self.has_thought = phase is Phase.THINKING
        self.held = ""  # may yet prove to be a marker, a label or the space before one
        self.label = ""  # still expected
        self.gap = ""  # what is left of it
        self._thinking = thinking
        self._is_blank = True  # the thoughts so far

    def awaits(self, token_id: int) -> bool:
        """Whether this token is the next marker. If so, call `advance` in place of `push`."""
        if self.phase is Phase.THINKING:
            return token_id == self._thinking.close_id
        return self.phase is Phase.OPENING and token_id == self._thinking.open_id

    def advance(self) -> str:
        """Passes a marker. Returns the last of the thoughts."""
        last, markers = "", self._thinking.markers
        if self.phase is Phase.OPENING:
            self.phase, self.has_thought, self.label = Phase.THINKING, True, markers.label
        else:
            last = "" if self.held == self.label.rstrip() else self.held.rstrip()
            self.phase, self.gap = Phase.ANSWER, markers.gap
        self.held = ""
        return last

    def push(self, text: str) -> tuple[str, str]:
        """The thoughts and the answer that this text settles."""
        if self.phase is Phase.THINKING:
            return self._think(self.held + text)
        if self.phase is Phase.OPENING:
            return self._open(self.held + text)
        if self.gap:
            text, self.gap = drop_start(text, self.gap)
        return "", text

    def finish(self) -> tuple[str, str]:
        return (self.advance(), "") if self.phase is Phase.THINKING else ("", self.held)

    def _open(self, text: str) -> tuple[str, str]:
        marker = self._thinking.markers.open if self._thinking.open_id is None else ""
        start = text.lstrip()
        if marker and start.startswith(marker):
            self.advance()
            return self.push(start.removeprefix(marker))
        if marker.startswith(start):
            self.held = text
            return "", ""
        self.phase, self.held = Phase.ANSWER, ""
        return "", text

    def _think(self, text: str) -> tuple[str, str]:
        if self.label:
            if self.label.startswith(text) and text != self.label:
                self.held = text
                return "", ""
            text, self.label = text.removeprefix(self.label), ""
        if self._is_blank:
            text = text.lstrip()
        ready = text
        if self._thinking.close_id is None:
            marker = self._thinking.markers.close
            self.held, found, answer = text.partition(marker)
            if found:
                return self.advance(), self.push(answer)[1]
            ready = without_partial(text, marker)
        ready = ready.rstrip()
        self.held = text[len(ready) :]
        self._is_blank &= not ready
        return ready, ""


def closing_calls(thoughts: str) -> str:
    """The whole tool calls with which thoughts end, if any."""
    rest = thoughts
    for start, end in CALL_TAGS:
        while rest.endswith(end) and start in rest:
            rest = rest.rpartition(start)[0].rstrip()
    return thoughts[len(rest) :].lstrip()


def drop_start(text: str, start: str) -> tuple[str, str]:
    """`text` less what it shares with `start`, and the part of `start` that later text may still hold."""
    shared = len(commonprefix([start, text]))  # noqa: RUF071 (no paths)
    return text[shared:], "" if text[shared:] else start[shared:]


def without_partial(text: str, marker: str) -> str:
    """`text` less an end that could begin `marker`, whose first character does not recur in it."""
    start = text.rfind(marker[0])
    return text[:start] if start >= 0 and marker.startswith(text[start:]) else text
