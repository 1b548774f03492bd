"""A request, translated for the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from fastlook._engine.options import Options
from fastlook._server.protocol.envelope import Envelope

if TYPE_CHECKING:
    from fastlook import Answer, Piece


@dataclass(frozen=True)
class ImageLink:
    """An image as the client named it. The prompt holds only an empty place for it."""

    url: str
    param: str  # where it was in the request


class ChoiceWriter(Protocol):
    """Writes one answer, either as events (opening, pieces, closing) or whole."""

    def opening(self) -> bytes: ...

    def piece(self, piece: "Piece") -> bytes: ...

    def closing(self, answer: "Answer") -> bytes: ...

    def whole(self, answer: "Answer") -> dict[str, Any]: ...


@dataclass(frozen=True)
class Choice:
    prompt: str | list[dict[str, Any]]
    options: Options
    writer: ChoiceWriter


@dataclass(frozen=True)
class Completion:
    choices: Sequence[Choice]
    images: Sequence[ImageLink]
    stream: bool
    envelope: Envelope
    fields: Mapping[str, str]  # the request's names for the library's arguments, where they differ
