"""Token ids back to text, a token at a time.

The pieces join to what transformers' `decode` gives with special tokens skipped.
"""

import codecs
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fastlook._errors import LoadError

if TYPE_CHECKING:
    from fastlook._checkpoint.checkpoint import Checkpoint

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_KNOWN_STEPS = {"ByteLevel", "ByteFallback", "Replace", "Metaspace", "Fuse", "Strip"}
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


class _Token(NamedTuple):
    data: bytes
    shown: bool = True
    is_fallback: bool = False  # one byte of a character that a SentencePiece vocabulary lacks


class Vocabulary:
    """Thread-safe. Tokens are looked up when first met, so making one costs nothing."""

    def __init__(self, checkpoint: "Checkpoint", vocab_size: int) -> None:
        self._backend = checkpoint.tokenizer.backend_tokenizer
        self._size = vocab_size
        self._special = {i for i, token in self._backend.get_added_tokens_decoder().items() if token.special}
        self._tokens: dict[int, _Token] = {}

        decoder = self._backend.decoder
        steps = _flatten(json.loads(decoder.__getstate__())) if decoder is not None else [{"type": "missing"}]
        by_type: dict[str, dict[str, Any]] = {step["type"]: step for step in steps}
        if unknown := by_type.keys() - _KNOWN_STEPS:
            raise LoadError(
                f"The tokenizer of {checkpoint.name} has a {min(unknown)} decoder. "
                "fastlook reads byte-level BPE and SentencePiece tokenizers."
            )
        self._bytes = (
            {char: byte for byte, char in enumerate(byte_alphabet())} if "ByteLevel" in by_type else {}
        )
        self._has_fallback = "ByteFallback" in by_type
        self._space = "▁" if by_type.keys() & {"Replace", "Metaspace"} else " "
        self._drops_first_space = (
            by_type.get("Strip", {}).get("start", 0) > 0
            or by_type.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )

    def token_bytes(self, token_id: int) -> bytes:
        """A special token gives its name, and an id that the tokenizer lacks gives nothing."""
        return self._token(token_id).data

    def text_stream(self, stop: Sequence[str] = ()) -> "TextStream":
        return TextStream(self, stop)

    def _token(self, token_id: int) -> _Token:
        if (token := self._tokens.get(token_id)) is None:
            token = self._tokens[token_id] = self._look_up(token_id)
        return token

    def _look_up(self, token_id: int) -> _Token:
        name = self._backend.id_to_token(token_id) if 0 <= token_id < self._size else None
        if name is None or token_id in self._special:
            return _Token((name or "").encode(), shown=False)
        if self._has_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return _Token(bytes.fromhex(match[1]), is_fallback=True)
        if all(char in self._bytes for char in name):
            return _Token(bytes(self._bytes[char] for char in name))
        return _Token(name.replace(self._space, " ").encode())


class TextStream:
    """One answer's text. It never gives part of a character, or text that may yet begin a stop string."""

    def __init__(self, vocabulary: Vocabulary, stop: Sequence[str]) -> None:
        self.stopped = False
        self._vocabulary = vocabulary
        self._stop = tuple(text for text in stop if text)
        self._longest_stop = max(map(len, self._stop), default=0)
        self._utf8 = _Utf8Decoder("replace")
        self._drop_space = vocabulary._drops_first_space
        self._held = ""
        # One bad byte spoils a whole run of fallback bytes, so a run's text is known only at its end.
        self._run = bytearray()
        self._run_tail = ""  # how the text would end if the run ended here

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show."""
        token = self._vocabulary._token(token_id)
        if self.stopped or not token.shown:
            return ""
        if token.is_fallback:
            return self._extend_run(token.data)
        return self._release(self._end_run() + self._utf8.decode(token.data))

    def finish(self) -> str:
        """The text that was held back."""
        if self.stopped:
            return ""
        text = self._release(self._end_run() + self._utf8.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _extend_run(self, byte: bytes) -> str:
        if not self._run:
            self._run_tail = self._held
        self._run += byte
        if not self._stop:
            return ""
        self._run_tail = (self._run_tail + self._utf8.decode(byte))[-self._longest_stop :]
        # A newline is a fallback byte, and must stop the answer now rather than a token later.
        return self._release(self._end_run()) if self._run_tail.endswith(self._stop) else ""

    def _end_run(self) -> str:
        if not self._run:
            return ""
        run, self._run = self._run, bytearray()
        self._utf8.reset()
        try:
            return run.decode()
        except UnicodeDecodeError:
            return "\ufffd" * len(run)

    def _release(self, text: str) -> str:
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        if not self._stop:
            return text
        text = self._held + text
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = max(len(text) - self._longest_stop + 1, 0)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stop):
            safe += 1
        self._held = text[safe:]
        return text[:safe]


def _flatten(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for inner in decoder["decoders"] for step in _flatten(inner)]
