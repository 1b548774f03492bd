"""The conversation that asks Higgs Audio to speak. The original layout has no chat template to give it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._errors import InputError, LoadError
from fastlook._prompt.encoding import TextEncoder

DEFAULT_SCENE = "Audio is recorded from a quiet room."
MARKERS = (
    *("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<|scene_desc_start|>", "<|scene_desc_end|>", "<|audio_out_bos|>", "<|audio_eos|>"),
)
_LONGEST_TOKEN = 128  # characters

# Consecutive parts of a prompt: token ids [rows], or frames [rows, codebooks]. It ends in text.
Parts = list[np.ndarray]


@dataclass(frozen=True, eq=False)
class EncodedVoice:
    transcript: str
    frames: np.ndarray  # in the delay pattern


class SpeechPrompts:
    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        known = checkpoint.tokenizer.get_added_vocab()
        if missing := [marker for marker in MARKERS if marker not in known]:
            raise LoadError(
                f"The tokenizer of {checkpoint.name} lacks {', '.join(missing)}. Copy Higgs Audio's there."
            )
        self._encoder = TextEncoder(checkpoint.tokenizer, ())
        self._context = context

    def build(self, text: str, voice: EncodedVoice | None = None, scene: str | None = None) -> Parts:
        setting = self._as_text("scene", DEFAULT_SCENE if scene is None else scene)
        opening = (
            f"<|begin_of_text|>{_header('system')}Generate audio following instruction.\n\n"
            f"<|scene_desc_start|>\n{setting}\n<|scene_desc_end|><|eot_id|>"
        )
        request = _ask_for(self._as_text("text", text))
        if voice is None:
            return [self._ids(opening + request)]
        example = _ask_for(self._as_text("voice", voice.transcript))
        return [self._ids(opening + example), voice.frames, self._ids(f"<|audio_eos|><|eot_id|>{request}")]

    def _as_text(self, name: str, value: Any) -> str:
        check_text(name, value)
        if len(value) > _LONGEST_TOKEN * self._context:  # not worth tokenizing
            raise InputError(
                f"{name} has {len(value):,} characters, and the context holds {self._context:,} tokens. "
                "Speak a few sentences at a time.",
                name,
            )
        return self._encoder.protect(value.strip())

    def _ids(self, text: str) -> np.ndarray:
        return np.array(self._encoder.encode(text, add_start=False), np.int32)


def check_text(name: str, value: Any) -> None:
    label = "The voice's transcript" if name == "voice" else name
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{label} must be a string with some words in it, not {value!r:.60}.", name)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{label} is not valid Unicode. Check its encoding.", name) from None


def _header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


def _ask_for(words: str) -> str:
    return f"{_header('user')}{words}<|eot_id|>{_header('assistant')}<|audio_out_bos|>"
