"""A conversation and its settings, translated for the model. Every chat protocol goes through here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastlook._engine.options import Options
from fastlook._errors import InputError
from fastlook._server.engine_facts import can_think, token_side
from fastlook._server.protocol.calls import CallReader
from fastlook._server.protocol.completion import (
    Attachment,
    Choice,
    Completion,
    PixelBounds,
    Writer,
    asked_format,
    common_options,
    for_choice,
    with_defaults,
)
from fastlook._server.protocol.requests import EFFORT_TOKENS, ChatRequest
from fastlook._server.protocol.tools import offer_tools
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Model

# Fields of chat that the other protocols take under the same names.
SHARED_FIELDS = frozenset(
    """stream temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty seed
    ignore_eos skip_special_tokens regex choices max_image_tokens mm_processor_kwargs chat_template_kwargs
    max_thinking_tokens min_tokens no_repeat_ngram_size stop_on_repeat""".split()  # noqa: SIM905
)
_SWITCH = "enable_thinking"


class Transcript:
    """Messages for the library, which opens any path or URL that it finds in one.

    So nothing is passed on as it came: each is written anew, with an empty place where a picture was.
    """

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        self.attachments: list[Attachment] = []
        self._has_only_thoughts = False  # the last message, which the assistant's next words then join

    def begin(self, role: str, **fields: Any) -> None:
        if not (role == "assistant" and self._has_only_thoughts):
            self.messages.append({"role": role, "content": [], "tool_calls": [], **fields})
        self._has_only_thoughts = False

    def add_text(self, text: str, *, even_empty: bool = False) -> None:
        if text or even_empty:
            self.messages[-1]["content"].append({"type": "text", "text": text})

    def add_attachment(
        self,
        where: str,
        *,
        url: str | None = None,
        data: str | None = None,
        detail: str | None = None,
        is_video: bool = False,
    ) -> None:
        """`data` is a data URL or bare base64."""
        if data:
            url = data if data[:5].lower() == "data:" else f"data:;base64,{data}"
        if not url:
            raise InputError(f"{where} has no data. The server stores no files, so send a data URL.", where)
        self.attachments.append(Attachment(url, where, is_video))
        self.messages[-1]["content"].append(
            {"type": "video"} if is_video else {"type": "image", "detail": detail}
        )

    def add_thoughts(self, text: str) -> None:
        self._has_only_thoughts |= self._turn_to_assistant()
        last = self.messages[-1]
        last["reasoning_content"] = "\n\n".join(filter(None, (last.get("reasoning_content"), text)))

    def add_call(self, call_id: str | None, name: str | None, arguments: Any, where: str) -> None:
        if name is None:
            raise InputError(f"{where}.name is missing.", f"{where}.name")
        self._turn_to_assistant()
        self._has_only_thoughts = False
        self.messages[-1]["tool_calls"].append(
            {"id": call_id, "function": {"name": name, "arguments": arguments}}
        )

    def _turn_to_assistant(self) -> bool:
        if is_new := not self.messages or self.messages[-1]["role"] != "assistant":
            self.begin("assistant")
        return is_new


@dataclass(frozen=True)
class Conversation:
    request: ChatRequest
    transcript: Transcript
    options: Options
    bounds: PixelBounds | None
    names: Mapping[str, str]  # the request's, for the library's arguments
    make_reader: Callable[[], CallReader] | None

    def new_reader(self) -> CallReader | None:
        return self.make_reader() if self.make_reader else None

    def completion(self, writer: Writer) -> Completion:
        n, transcript = self.request.n, self.transcript
        choices = [Choice(transcript.messages, for_choice(self.options, index)) for index in range(n)]
        return Completion(
            choices, transcript.attachments, self.request.stream, writer, self.names, n, self.bounds
        )


def read_conversation(
    request: ChatRequest,
    transcript: Transcript,
    renamed: Mapping[str, str],
    model: "Model",
    settings: Settings,
) -> Conversation:
    """`renamed` has the protocol's own names for fields of chat."""
    if request.top_logprobs and not request.logprobs:
        raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if request.add_generation_prompt == request.continue_final_message:
        raise InputError(
            "add_generation_prompt must be false with continue_final_message, and true without it.",
            "add_generation_prompt",
        )
    for message in transcript.messages:
        message["content"] = message["content"] or ""
    options, names = asked_format(request)
    options |= common_options(request)
    options["max_tokens"] = request.max_completion_tokens or request.max_tokens
    options["logprobs"] = request.top_logprobs if request.logprobs else None
    options["continue_final_message"] = request.continue_final_message
    options["max_image_tokens"], bounds = _image_bounds(request, model)
    options["fps"] = request.mm_processor_kwargs.fps if request.fps is None else request.fps
    options["max_frames"], options["max_video_tokens"] = request.max_frames, request.max_video_tokens
    if bounds and any(each.is_video for each in transcript.attachments):
        problem = "The pixel bounds in mm_processor_kwargs do not apply to clips. Use max_video_tokens."
        raise InputError(problem, "mm_processor_kwargs")
    names["thinking"] = _add_thinking(request, options, model, settings.defaults)
    make_reader = offer_tools(request, transcript.messages, options, template_has_tools=model.supports_tools)
    if make_reader and request.tool_choice.is_forced:
        names["json_schema"] = "tools"
    names |= {
        "prompt": "messages",
        "images": "messages",
        "videos": "messages",
        "template_options": "chat_template_kwargs",
    }
    names = {
        **renamed,
        **{option: renamed.get(field, field) for option, field in names.items() if field != option},
    }
    return Conversation(
        request, transcript, with_defaults(options, settings.defaults), bounds, names, make_reader
    )


def _image_bounds(request: ChatRequest, model: "Model") -> tuple[int | None, PixelBounds | None]:
    """`max_image_tokens`, and what remains to be done by resizing."""
    asked, tokens = request.mm_processor_kwargs, request.max_image_tokens
    least, most = asked.min_pixels, asked.max_pixels
    if not (least or most or asked.size):
        return tokens, None
    side = token_side(model)
    if asked.size:
        if side is None:
            problem = (
                "mm_processor_kwargs.size has no meaning for this model. Use max_pixels or max_image_tokens."
            )
            raise InputError(problem, "mm_processor_kwargs.size")
        least, most = least or asked.size.shortest_edge, most or asked.size.longest_edge
    if least and most and least > most:
        raise InputError("In mm_processor_kwargs, min_pixels exceeds max_pixels.", "mm_processor_kwargs")
    if side and most:  # the family shrinks pictures itself, exactly as its processor does
        fitting = max(most // side**2, 1)
        return fitting if tokens is None else min(tokens, fitting), PixelBounds(least, None, side)
    return tokens, PixelBounds(least, most, side or 1)


def _add_thinking(request: ChatRequest, options: Options, model: "Model", defaults: Options) -> str:
    """Sets the options for thoughts and the template. Returns the field that turns thinking on or off."""
    asked, effort, variables = request.thinking, request.reasoning_effort, request.chat_template_kwargs
    switch = variables.get(_SWITCH)
    if not isinstance(switch, bool | None):
        raise InputError(f"In chat_template_kwargs, {_SWITCH} must be true or false.", "chat_template_kwargs")
    wishes = {  # the most explicit first
        "chat_template_kwargs": switch,
        "thinking": asked and (can_think(model) if asked.type == "adaptive" else asked.type == "enabled"),
        "reasoning_effort": effort and effort != "none",
    }
    field = next((field for field, wish in wishes.items() if wish is not None), "thinking")
    usual = defaults.get("template_options") or {}
    options["template_options"] = {
        name: value for name, value in {**usual, **variables}.items() if name != _SWITCH
    }
    options["thinking"] = usual.get(_SWITCH) if wishes[field] is None else bool(wishes[field])
    budgets = (request.max_thinking_tokens, asked and asked.budget_tokens, EFFORT_TOKENS.get(effort or ""))
    options["max_thinking_tokens"] = next((budget for budget in budgets if isinstance(budget, int)), None)
    return field
