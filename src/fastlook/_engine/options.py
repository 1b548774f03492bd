"""The keyword arguments of `generate`, and what the commands must know of `load`'s. Free of torch."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
CHECKPOINT_PARTS = ("adapter", "vision_tower", "projector")
# The options that also apply where no text is written.
PROMPT_OPTIONS = (
    *("max_image_tokens", "videos", "fps", "max_frames", "max_video_tokens", "raw", "continue_final_message"),
    *("template_options", "tools", "thinking", "adapter"),
)


class Options(TypedDict, total=False):
    """None means the default: the checkpoint's where it has one."""

    max_tokens: int | None  # default: until an end token or the end of the context
    min_tokens: int | None  # before an end token or a stop string may end the answer
    temperature: float | None  # 0 is greedy
    top_k: int | None  # 0 keeps every token
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None  # no run of this many tokens comes twice, the prompt included
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_on_repeat: bool | None  # end an answer that has fallen into a cycle
    logprobs: int | None  # 0 reports the chosen tokens; n adds the n likeliest at each place, up to 20
    prompt_logprobs: int | None  # the same for the prompt's own tokens
    ignore_eos: bool | None
    skip_special_tokens: bool | None  # default: True
    max_image_tokens: int | None  # per image
    videos: Any  # a clip or a list of them: a path, URL, bytes, binary file or list of frames
    fps: float | None  # frames to take for each second of a clip
    max_frames: int | None  # per clip
    max_video_tokens: int | None  # per clip
    raw: bool | None  # take a string prompt as it is, with no chat template
    continue_final_message: bool | None  # go on with the last message, an assistant's
    thinking: bool | None  # default: as the chat template has it
    max_thinking_tokens: int | None  # then the thoughts are closed and the answer follows
    template_options: Mapping[str, Any] | None  # variables for the chat template
    tools: Sequence[Mapping[str, Any]] | None  # OpenAI-style definitions for the chat template
    json_schema: Mapping[str, Any] | type | None  # a schema or a Pydantic class
    regex: str | None
    choices: Sequence[str] | None
    labels: Sequence[str] | None  # write nothing, and answer with the likeliest of these; see `classify`
    adapter: str | None  # one of those given to `load` as adapters=


def take_parts(loading: dict[str, Any]) -> dict[str, Any]:
    """Moves the arguments that `open_checkpoint` takes beside the model out of those of `load`."""
    return {name: loading.pop(name, None) for name in CHECKPOINT_PARTS}


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")
