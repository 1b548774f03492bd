"""An answer as a row of blocks (thoughts, text and calls), which is how the newer protocols see it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from fastlook._server.protocol.calls import CallReader, Part
from fastlook._server.protocol.completion import Usage, new_call_id

if TYPE_CHECKING:
    from fastlook import Answer, Piece

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    name: str | None  # a call's
    id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """The `Writer` of one answer. A protocol says how a block opens, grows and closes."""

    answer: "Answer"  # once it has ended

    def __init__(self, reader: CallReader | None) -> None:
        self.blocks: list[Block] = []
        self._reader = reader

    @abstractmethod
    def opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def closed(self, block: Block) -> bytes: ...

    @abstractmethod
    def finished(self, usage: Usage) -> dict[str, Any]:
        """The whole response."""

    def piece(self, index: int, piece: "Piece") -> bytes:
        return self._add("reasoning", piece) if piece.is_reasoning else self._add_text(piece)

    def closing(self, index: int, answer: "Answer") -> bytes:
        self.answer, complete = answer, answer.finish_reason == "stop"
        events = self._add_parts(self._reader.finish(complete=complete)) if self._reader else b""
        if not self.blocks:
            events += self._open("text", None)
        self.blocks[-1].is_cut_short = not complete
        return events + self.closed(self.blocks[-1])

    def whole(self, answers: Sequence["Answer"], usage: Usage) -> dict[str, Any]:
        self._add("reasoning", answers[0].reasoning or "")
        self._add_text(answers[0].text)
        self.closing(0, answers[0])
        return self.finished(usage)

    def _add_text(self, text: str) -> bytes:
        return self._add_parts(self._reader.push(text)) if self._reader else self._add("text", text)

    def _add_parts(self, parts: Iterable[Part]) -> bytes:
        return b"".join(
            self._add("text", part) if isinstance(part, str) else self._add("call", part.arguments, part.name)
            for part in parts
        )

    def _add(self, kind: Kind, text: str, name: str | None = None) -> bytes:
        begins = name or (text and (not self.blocks or self.blocks[-1].kind != kind))
        events = self._open(kind, name) if begins else b""
        if text:
            self.blocks[-1].pieces.append(text)
            events += self.grown(self.blocks[-1], text)
        return events

    def _open(self, kind: Kind, name: str | None) -> bytes:
        events = self.closed(self.blocks[-1]) if self.blocks else b""
        self.blocks.append(Block(len(self.blocks), kind, name))
        return events + self.opened(self.blocks[-1])
