"""Token ids back to text, a token at a time.

The pieces join to what transformers' `decode` gives with or without special tokens.
"""

import codecs
import json
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fastlook._errors import FastlookWarning, LoadError
from fastlook._prompt.thinking import Phase, Splitter, drop_start

if TYPE_CHECKING:
    from fastlook._checkpoint.checkpoint import Checkpoint

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_KNOWN_STEPS = {"ByteLevel", "ByteFallback", "Replace", "Metaspace", "Fuse", "Strip"}
_STAND_INS = range(0xD800, 0xE000)  # surrogates, which no decoded text holds
_STAND_IN = re.compile("[\ud800-\udfff]")
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


class _Token(NamedTuple):
    data: bytes
    is_special: bool = False
    is_fallback: bool = False  # one byte of a character that a SentencePiece vocabulary lacks


class Vocabulary:
    """Thread-safe. Tokens are looked up when first met, so making one costs nothing."""

    def __init__(self, checkpoint: "Checkpoint", vocab_size: int) -> None:
        self._backend = checkpoint.tokenizer.backend_tokenizer
        self.size = vocab_size
        added = self._backend.get_added_tokens_decoder()
        self._special = {i: token.content for i, token in added.items() if token.special}
        self._end_tokens = checkpoint.eos_token_ids
        self._has_warned = False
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

    def special_ids(self, names: Iterable[str]) -> set[int]:
        return self._special.keys() & map(self._backend.token_to_id, names)

    def spelled(self, token_ids: Sequence[int]) -> str:
        """The tokens' text, special ones included."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def rough_text(self, token_id: int) -> str:
        """What a token adds to an answer, if it holds whole characters."""
        token = self._token(token_id)
        return "" if token.is_special else token.data.decode(errors="replace")

    def _warn_of_dropping(self, token_id: int) -> None:
        if not self._has_warned and token_id not in self._end_tokens:
            self._has_warned = True
            warnings.warn(
                f"The model wrote the special token {self._special[token_id]}, which is left out of the "
                "text. To keep such tokens, set skip_special_tokens=False (--no-skip-special-tokens).",
                FastlookWarning,
                stacklevel=2,
            )

    def _token(self, token_id: int) -> _Token:
        if (token := self._tokens.get(token_id)) is None:
            token = self._tokens[token_id] = self._look_up(token_id)
        return token

    def _look_up(self, token_id: int) -> _Token:
        name = self._backend.id_to_token(token_id) if 0 <= token_id < self.size else None
        if name is None or token_id in self._special:
            return _Token((name or "").encode(), is_special=name is not None)
        if self._has_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return _Token(bytes.fromhex(match[1]), is_fallback=True)
        if all(char in self._bytes for char in name):
            return _Token(bytes(self._bytes[char] for char in name))
        return _Token(name.replace(self._space, " ").encode())


class TextStream:
    """One answer's text. It never gives part of a character, or text that may yet begin a stop string."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: Sequence[str] = (),
        *,
        skip_special_tokens: bool = True,
        kept_tokens: Collection[int] = (),
        lead: str | None = None,
        splitter: Splitter | None = None,
    ) -> None:
        """`lead` is dropped from the answer's start. By default it is the space that the tokenizer drops."""
        self.stopped = False
        self.may_stop = True  # until it is set again, stop strings are text
        self.thought = ""  # not yet taken
        self._vocabulary = vocabulary
        self._splitter = splitter
        self._kept = kept_tokens if skip_special_tokens else vocabulary._special
        self._stop = tuple(text for text in stop if text)
        self._stand_ins: dict[int, str] = {}
        if self._stop and skip_special_tokens:
            self._let_stops_match_skipped_tokens()
        self._longest_stop = max(map(len, self._stop), default=0)
        self._utf8 = _Utf8Decoder("replace")
        self._lead = " " * vocabulary._drops_first_space if lead is None else lead
        self._held = ""
        # One bad byte spoils a whole run of fallback bytes, so a run's text is known only at its end.
        self._run = bytearray()
        self._run_tail = ""  # how the text would end if the run ended here

    @property
    def has_thought(self) -> bool:
        return self._splitter is not None and self._splitter.has_thought

    def take_thought(self) -> str:
        thought, self.thought = self.thought, ""
        return thought

    def push(self, token_id: int) -> str:
        """The part of the answer that this token makes safe to show."""
        token = self._vocabulary._token(token_id)
        if self.stopped or not token.data:
            return ""
        if self._splitter and self._splitter.awaits(token_id):
            text = self._release(self._flush())
            if self._splitter.awaits(token_id):
                self.thought += self._splitter.advance()
                return text
            return text + self.push(token_id)
        if token.is_special and token_id not in self._kept:
            return self._skip(token_id)
        if token.is_fallback:
            return self._extend_run(token.data)
        return self._release(self._end_run() + self._utf8.decode(token.data))

    def finish(self) -> str:
        """The text that was held back."""
        if self.stopped:
            return ""
        text = self._release(self._flush())
        if self._splitter:
            thought, answer = self._splitter.finish()
            self.thought += thought
            text += self._answer(answer)
        held, self._held = self._held, ""
        return text + self._visible(held)

    def _let_stops_match_skipped_tokens(self) -> None:
        """Such a token passes through the search as one character, which is then taken out."""
        stops, every = list(self._stop), "\0".join(self._stop)
        named = [(i, name) for i, name in self._vocabulary._special.items() if name in every]
        skipped = [(i, name) for i, name in named if i not in self._kept]
        for (token_id, name), stand_in in zip(skipped, map(chr, _STAND_INS), strict=False):
            self._stand_ins[token_id] = stand_in
            stops = [stop.replace(name, stand_in) for stop in stops]
        self._stop = tuple({*self._stop, *stops})

    def _skip(self, token_id: int) -> str:
        is_thinking = self._splitter is not None and self._splitter.phase is Phase.THINKING
        if token_id in self._stand_ins and not is_thinking:
            return self._release(self._flush() + self._stand_ins[token_id])
        self._vocabulary._warn_of_dropping(token_id)
        return ""

    def _visible(self, text: str) -> str:
        return _STAND_IN.sub("", text) if self._stand_ins else text

    def _flush(self) -> str:
        return self._end_run() + self._utf8.decode(b"", final=True)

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
        if self._splitter:
            thought, text = self._splitter.push(text)
            self.thought += thought
        return self._answer(text)

    def _answer(self, text: str) -> str:
        if self._lead:
            text, self._lead = drop_start(text, self._lead)
        if not self._stop or not self.may_stop:
            return self._visible(text)
        text = self._held + text
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return self._visible(text[: min(found)])
        safe = max(len(text) - self._longest_stop + 1, 0)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stop):
            safe += 1
        self._held = text[safe:]
        return self._visible(text[:safe])


def _flatten(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for inner in decoder["decoders"] for step in _flatten(inner)]
