"""The fields that clients send. Types are checked here; the model checks the ranges of its own options."""

import functools
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from fastlook._errors import InputError, LimitError
from fastlook._server.log import logger
from fastlook._server.protocol.body import check_values

Detail = Literal["auto", "low", "high", "original"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Strings = Annotated[list[str], Field(fail_fast=True)]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
# Fields that cannot be honoured: the values that ask for nothing, and the reason.
Unsupported = dict[str, tuple[tuple[Any, ...], str]]

EFFORT_TOKENS = {"minimal": 256, "low": 1024, "medium": 4096}  # of thought; higher efforts have no limit
_MOST_ITEMS = 20_000
_MOST_PIXELS = 2**24  # that a picture may be enlarged to
_MOST_REPORTED = 256
_AUDIO_PARTS = ("audio", "audio_url", "input_audio")
# Fields that change no answer, so that ignoring them is no news.
_HARMLESS = frozenset(
    """annotations cache_control description id index metadata model name prompt_cache_key refusal
    safety_identifier service_tier signature status strict type user filename media_type""".split()  # noqa: SIM905
)
_reported: set[str] = set()


def _report_unknown(names: set[str]) -> None:
    for name in names:
        if len(_reported) >= _MOST_REPORTED:
            return
        if name[:60] not in _reported:
            _reported.add(name[:60])
            logger.warning("A request has the unknown field %a. It is ignored, now and later.", name[:60])


def _check_length(messages: Any) -> None:
    """Before validation, which takes seconds for such a list and would stall every other client."""
    if not isinstance(messages, list):
        return
    lists = (
        value
        for message in messages[:_MOST_ITEMS]
        if isinstance(message, dict)
        for value in (message.get("content"), message.get("tool_calls"))
        if isinstance(value, list)
    )
    if len(messages) + sum(map(len, lists)) > _MOST_ITEMS:
        raise LimitError(
            f"messages holds more than {_MOST_ITEMS:,} messages, parts and tool calls. Send fewer.",
            "messages",
        )


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    """Each is a text, or its tokens."""
    is_one = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    return [value] if is_one else value


def as_parts(content: Any) -> Any:
    parts = _listed(content)
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _as_image_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def as_typed(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


def _as_thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


def counted(value: Any) -> Any:
    """For a field that may hold JSON in a string, which the body's own count does not see."""
    if isinstance(value, str):
        check_values(value.encode())
    return value


def _as_schema(value: Any) -> Any:
    return from_json(counted(value)) if isinstance(value, str) else value


Schema = Annotated[dict[str, Any], BeforeValidator(_as_schema)]


class Fields(BaseModel):
    """Unknown fields are dropped and logged, and null means the default."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        if not given.keys() <= cls._known():
            _report_unknown(given.keys() - cls._known())
        return given

    @classmethod
    @functools.cache
    def _known(cls) -> frozenset[str]:
        others = (*getattr(cls, "unsupported", ()), *getattr(cls, "passed_on", ()))
        return _HARMLESS.union(others, (field.alias or name for name, field in cls.model_fields.items()))


class Request(Fields):
    unsupported: ClassVar[Unsupported] = {}
    passed_on: ClassVar[frozenset[str]] = frozenset()  # mean the same in chat, which checks them

    @classmethod
    def read(cls, data: dict[str, Any]) -> Self:
        for name, (harmless, reason) in cls.unsupported.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise InputError(f"{name} is not supported. {reason}", name)
        _check_length(data.get("messages"))
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])[1:]
            problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            if param.endswith(".type") and first["input"] in _AUDIO_PARTS:
                problem = "Audio cannot be read. Send a transcript as text"
            raise InputError(f"{param}: {problem}.", param) from None

    def shared(self, data: dict[str, Any]) -> dict[str, Any]:
        return {name: data[name] for name in self.passed_on & data.keys()}


class ImageUrl(Fields):
    url: str
    detail: Detail = "auto"


class File(Fields):
    file_data: str | None = None
    detail: Detail = "auto"


class ContentPart(Fields):
    type: Literal["text", "refusal", "image_url", "image", "file", "video_url", "video"]
    file: File | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl, BeforeValidator(_as_image_url)] | None = None
    video_url: Annotated[ImageUrl, BeforeValidator(_as_image_url)] | None = None
    video: str | None = None
    image: str | None = None  # transformers' style, as is `url`
    url: str | None = None


class CalledFunction(Fields):
    name: str
    arguments: Annotated[Any, BeforeValidator(counted)] = ""  # JSON in a string, or the object itself


class ToolCall(Fields):
    id: str | None = None
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[ContentPart], Field(fail_fast=True), BeforeValidator(as_parts)] | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    function_call: CalledFunction | None = None  # the older form, answered by the role "function"
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # the same as a string; some servers' clients send objects


class Function(Fields):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=128)


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @property
    def is_forced(self) -> bool:
        return (self.allowed_tools.mode if self.allowed_tools else self.type) in ("required", "function")


class JsonSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Fields):
    include_usage: bool = False


class StructuredOutputs(Fields):
    """vLLM's."""

    definition: Schema | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Strings | None = None
    json_object: bool = False
    grammar: str | None = None
    structural_tag: str | None = None


class Size(Fields):
    """Despite their names, these count pixels, as in Qwen's processors."""

    shortest_edge: int | None = Field(default=None, ge=1, le=_MOST_PIXELS)
    longest_edge: int | None = Field(default=None, ge=1)


class ProcessorOptions(Fields):
    min_pixels: int | None = Field(default=None, ge=1, le=_MOST_PIXELS)
    max_pixels: int | None = Field(default=None, ge=1)
    size: Size | None = None
    fps: float | None = None


class Thinking(Fields):
    """Anthropic's form, which other servers have taken up for chat."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(default=None, ge=0)


class CommonRequest(Request):
    unsupported: ClassVar[Unsupported] = {
        "audio": ((), "Answers are text."),
        "modalities": ((["text"], []), "Answers are text."),
        "functions": (([],), "Use tools."),
        "function_call": (("none",), "Use tool_choice."),
        "web_search_options": ((), "The server does not search."),
        "verbosity": (("medium",), "The model has no such setting."),
        "store": ((False,), "The server keeps no completions."),
        "suffix": (("",), "Text is only continued at its end."),
        "best_of": ((1,), "Use n."),
        "guided_grammar": ((), "Use a schema, a regex or choices."),
        "prompt_logprobs": ((), "Use /v1/completions, with echo and logprobs."),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=128)
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[Strings, BeforeValidator(_listed), Field(max_length=64)] | None = None
    response_format: ResponseFormat | None = None
    # The library's options that OpenAI lacks.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    choices: Strings | None = None
    skip_special_tokens: bool | None = None
    min_tokens: int | None = None
    no_repeat_ngram_size: int | None = None
    stop_on_repeat: bool | None = None
    # vLLM's.
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()


class ChatRequest(CommonRequest):
    messages: list[Message] = Field(default=[], fail_fast=True)  # another protocol's are translated apart
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    tools: list[Tool] = Field(default=[], max_length=128)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    max_image_tokens: int | None = None
    fps: float | None = None
    max_frames: int | None = None
    max_video_tokens: int | None = None
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    thinking: Annotated[Thinking, BeforeValidator(_as_thinking)] | None = None
    max_thinking_tokens: int | None = Field(default=None, ge=0)


class TextRequest(CommonRequest):
    unsupported: ClassVar[Unsupported] = CommonRequest.unsupported | {
        "reasoning_effort": (("none",), "Use /v1/chat/completions.")
    }

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)] = Field(min_length=1, max_length=128)
    logprobs: int | None = None
    echo: bool = False
