"""The fields that clients send. Types are checked here; the model checks the ranges of its own options."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fastlook._errors import InputError, LimitError

Detail = Literal["auto", "low", "high", "original"]

_MOST_ITEMS = 20_000
# Fields of OpenAI's that cannot be honoured: the values that ask for nothing, and the reason.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "audio": ((), "Answers are text."),
    "modalities": ((["text"], []), "Answers are text."),
    "functions": (([],), "Use tools."),
    "function_call": (("none",), "Use tool_choice."),
    "web_search_options": ((), "The server does not search."),
    "reasoning_effort": (("none",), "The model has no such setting."),
    "verbosity": (("medium",), "The model has no such setting."),
    "store": ((False,), "The server keeps no completions."),
    "suffix": (("",), "Text is only continued at its end."),
    "best_of": ((1,), "Use n."),
}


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


def _as_parts(content: Any) -> Any:
    parts = _listed(content)
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _as_image_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def _as_tool_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class Fields(BaseModel):
    """Unknown fields are dropped, and null means the default."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class ImageUrl(Fields):
    url: str
    detail: Detail = "auto"


class File(Fields):
    file_data: str | None = None
    filename: str | None = None
    detail: Detail = "auto"


class ContentPart(Fields):
    type: Literal["text", "refusal", "image_url", "image", "file"]
    file: File | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl, BeforeValidator(_as_image_url)] | None = None
    image: str | None = None  # transformers' style, as is `url`
    url: str | None = None


class CalledFunction(Fields):
    name: str
    arguments: Any = ""  # JSON in a string, or from some clients the object itself


class ToolCall(Fields):
    id: str | None = None
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[ContentPart], BeforeValidator(_as_parts)] | None = None
    tool_calls: list[ToolCall] = []
    function_call: CalledFunction | None = None  # the older form, answered by the role "function"
    tool_call_id: str | None = None
    name: str | None = None


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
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


class CommonRequest(Fields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[str], BeforeValidator(_listed), Field(max_length=64)] | None = None
    response_format: ResponseFormat | None = None
    # The library's options that OpenAI lacks.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    choices: list[str] | None = None

    @classmethod
    def read(cls, data: dict[str, Any]) -> Self:
        for name, (harmless, reason) in _UNSUPPORTED.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise InputError(f"{name} is not supported. {reason}", name)
        _check_length(data.get("messages"))
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])[1:]
            problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise InputError(f"{param}: {problem}.", param) from None


class ChatRequest(CommonRequest):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    max_image_tokens: int | None = None


class TextRequest(CommonRequest):
    prompt: Annotated[list[str], BeforeValidator(_listed)] = Field(min_length=1, max_length=128)
    max_tokens: int | None = 16  # OpenAI's default on this route
    logprobs: int | None = None
    echo: bool = False
