"""From an input to the prompt that embeds it, and from that prompt's final states to a vector."""

import unicodedata
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.pooling import Pooling, read_pooling
from fastlook._engine.scoring import Plan
from fastlook._engine.settings import whole_number
from fastlook._errors import InputError
from fastlook._prompt.builder import PromptBuilder
from fastlook._prompt.messages import checked_text
from fastlook._runtime.readings import StateReading
from fastlook._runtime.sequence import Sequence

# Qwen3-VL-Embedding's. Its reranker has the same limits.
_INSTRUCTION = "Represent the user's input."
_QWEN_LIMITS = {"max_image_tokens": 1800, "fps": 1, "max_frames": 64, "max_video_tokens": 7680}
_KEYS = ("text", "image", "video", "instruction")


class Embedding(NamedTuple):
    """As `measuring` takes it."""

    prompt: Any
    images: Any
    options: dict[str, Any]
    plan: Plan


class Embedder:
    """Thread-safe."""

    def __init__(self, checkpoint: Checkpoint, prompts: PromptBuilder, width: int, sees: bool) -> None:
        self._name, self._saved = checkpoint.name, checkpoint.pooling_files
        self._prompts, self._width, self._sees = prompts, width, sees
        self.limits = _QWEN_LIMITS if checkpoint.config.model_type == "qwen3_vl" else {}

    @cached_property
    def _own_pooling(self) -> Pooling | None:
        return read_pooling(self._saved, self._name)

    def prepare(self, item: Any, images: Any, options: Mapping[str, Any]) -> Embedding:
        """`options` may have an instruction and dimensions, beside those that shape a prompt."""
        pooling, given = self._own_pooling or Pooling(), {k: v for k, v in options.items() if v is not None}
        size = whole_number("dimensions", given.pop("dimensions", self._width), 1, self._width)
        instruction = given.pop("instruction", pooling.instruction)
        if isinstance(item, Mapping):
            if not item.keys() <= set(_KEYS):
                raise InputError(f"An input that is a dict may have only {', '.join(_KEYS)}.", "inputs")
            instruction, images = item.get("instruction") or instruction, item.get("image")
            given |= {"videos": item["video"]} if item.get("video") is not None else {}
            item = checked_text(item.get("text") or "", "An input's text")
        elif not isinstance(item, str | list | tuple):
            item, images = "", item
        if not item and images is None and "videos" not in given:
            raise InputError("An input is empty. Give it some text or a picture.", "inputs")
        instruction = checked_text(instruction or "", "instruction")
        prompt: Any
        if self._own_pooling and not self._sees and isinstance(item, str):  # such a model has no chat
            prompt, given["raw"] = self._prompts.as_text(instruction + item), True
        else:
            prompt = _conversation(item, _as_sentence(instruction))

        def plan(sequence: Sequence) -> tuple[list[Sequence], Callable[[], np.ndarray]]:
            length = sequence.prompt_length
            places = range(length - 1 if pooling.mode == "last" else 0, length)
            weights = np.arange(1, len(places) + 1) if pooling.mode == "weighted" else np.ones(len(places))
            reading = sequence.reading = StateReading(places, (weights / weights.sum()).astype(np.float32))

            def result() -> np.ndarray:
                vector = reading.result()[:size]
                return vector / max(np.linalg.norm(vector), 1e-12) if pooling.normalizes else vector

            return [], result

        return Embedding(prompt, images, {**self.limits, **given}, plan)


def is_conversation(inputs: Any) -> bool:
    return bool(inputs) and all(isinstance(each, Mapping) and "role" in each for each in inputs)


def _as_sentence(instruction: str) -> str:
    text = instruction.strip() or _INSTRUCTION
    return text if unicodedata.category(text[-1]).startswith("P") else f"{text}."


def _conversation(item: Any, instruction: str) -> list[Any]:
    """Pictures and clips that come beside it go before the user's text."""
    messages = [{"role": "user", "content": item or []}] if isinstance(item, str) else list(item)
    if not is_conversation(messages):
        raise InputError(
            'An input that is a list must hold messages. Use {"text": ..., "image": ...}.', "inputs"
        )
    if messages[-1]["role"] == "assistant" and _is_empty(messages[-1].get("content")):
        messages.pop()  # vLLM's way to ask for the opening of an answer, which is always written here
    has_own = any(message["role"] in ("system", "developer") for message in messages)
    return messages if has_own else [{"role": "system", "content": instruction}, *messages]


def _is_empty(content: Any) -> bool:
    return not content or content == [{"type": "text", "text": ""}]
