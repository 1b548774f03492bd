"""Messages to text, through the checkpoint's chat template.

Templates differ in the form of content that they read, and most drop what they cannot read without
a word. So each shape of conversation is first rendered with markers in place of its texts, in one
form after another, until a form keeps every marker and every image.
"""

import inspect
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

from fastlook._errors import FastlookWarning, InputError
from fastlook._prompt.encoding import TextEncoder
from fastlook._prompt.messages import ImagePart, Message, ToolCall, VideoPart, image_parts, video_parts
from fastlook._prompt.thinking import SWITCH

# For checkpoints with no template: a lone user message is simply continued.
_TRANSCRIPT = (
    "{% if messages | length == 1 and messages[0].role == 'user' %}{{ messages[0].content }}{% else %}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content + '\\n' }}{% endfor %}"
    "Assistant:{% endif %}"
)
_PROBE_NAME = "fastlook_probe"
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE_NAME, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_MARK = "~~"
_MAX_SHAPES = 256
_MAX_WARNINGS = 32  # a server's clients choose the names


@dataclass(frozen=True)
class _Form:
    rewrite: Callable[[list[Message]], list[Message]]
    listed_roles: tuple[str, ...]  # roles whose content is a list of parts; the others' is a string
    lists_videos: bool  # whether a clip is a part of its own kind, or the text of its placeholder


class ChatTemplate:
    """Thread-safe."""

    def __init__(
        self,
        tokenizer: Any,
        source: str | None,
        placeholder: str,
        encoder: TextEncoder,
        video_placeholder: str = "",
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._placeholder, self._video_placeholder = placeholder, video_placeholder
        self._encoder = encoder
        self._forms: dict[object, _Form] = {}
        self._unread: set[str] = set()

    @cached_property
    def supports_tools(self) -> bool:
        try:
            question = [Message("user", ("?",))]
            return _PROBE_NAME in self._apply(question, self._form_for(question, True), [_PROBE_TOOL])
        except InputError:
            return False

    @cached_property
    def answer_lead(self) -> str:
        """The whitespace that the template puts between its call for an answer and the answer."""
        question = Message("user", ("?",))
        exchange = [question, Message("assistant", (_PROBE_NAME,))]
        try:
            asked, answered = (self._apply(m, self._form_for(m, False), None) for m in ([question], exchange))
        except InputError:
            return ""
        lead = answered.partition(_PROBE_NAME)[0].removeprefix(asked)
        return lead if lead.isspace() else ""

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        options: dict[str, Any],
        continue_final_message: bool,
    ) -> str:
        """The prompt's text, with one placeholder for each image, in the messages' order."""
        self._check_options(options)
        if self._source is None and len(messages) > 1:
            warnings.warn(
                "This model has no chat template, so the messages were written as a plain transcript. "
                "To choose the format yourself, pass a string with raw=True.",
                FastlookWarning,
                stacklevel=2,
            )
        form = self._form_for(messages, bool(tools))
        try:
            text = self._apply(messages, form, tools, options, continue_final_message)
        except InputError:
            if (wrapped := _with_object_arguments(messages)) == messages:
                raise
            text = self._apply(wrapped, form, tools, options, continue_final_message)
        return self._reopened(text, options) if messages[-1].role == "tool" else text

    def _reopened(self, text: str, options: dict[str, Any]) -> str:
        """Gemma 4's template ends a turn that has both text and calls, and then asks for no answer."""
        question = [Message("user", (_PROBE_NAME,))]
        asked = self._apply(question, self._form_for(question, False), None, options)
        ending, _, opening = asked.rpartition(_PROBE_NAME)[2].partition("\n")
        is_closed = ending.strip() and text.endswith(f"{ending}\n") and not text.endswith(opening)
        return text + opening if is_closed else text

    def _check_options(self, options: dict[str, Any]) -> None:
        if options and (taken := options.keys() & self._reserved_names):
            raise InputError(
                f"template_options cannot set {min(taken)}, which fastlook sets itself.", "template_options"
            )
        for name in options.keys() - self._unread - {SWITCH}:
            if name not in (self._source or "") and len(self._unread) < _MAX_WARNINGS:
                self._unread.add(name)
                warnings.warn(
                    f"The chat template does not read {name[:60]!r}, so that template option has no effect.",
                    FastlookWarning,
                    stacklevel=2,
                )

    @cached_property
    def _reserved_names(self) -> set[str]:
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*own, "messages", "conversations"} - {"documents"}

    def _form_for(self, messages: list[Message], with_tools: bool) -> _Form:
        shape = with_tools, tuple(map(_shape, messages))
        if (form := self._forms.get(shape)) is None:
            form = self._find_form(messages, with_tools)
            if len(self._forms) >= _MAX_SHAPES:
                self._forms.clear()
            self._forms[shape] = form
        return form

    def _find_form(self, messages: list[Message], with_tools: bool) -> _Form:
        marked, markers = _with_markers(messages)
        images, videos = len(image_parts(messages)), len(video_parts(messages))
        problem = InputError("The model's chat template leaves out some of these messages.", "prompt")
        for form in _forms(bool(videos)):
            try:
                text = self._apply(marked, form, [_PROBE_TOOL] if with_tools else None)
            except InputError as error:
                problem = error
                continue
            printed_a_list = "'text': " in text or '"text": ' in text
            has_images = not images or text.count(self._placeholder) == images
            has_videos = not videos or text.count(self._video_placeholder) == videos
            if has_images and has_videos and not printed_a_list and markers <= set(text.split(_MARK)):
                return form
        raise problem

    def _apply(
        self,
        messages: list[Message],
        form: _Form,
        tools: list[Any] | None,
        options: dict[str, Any] | None = None,
        continues: bool = False,
    ) -> str:
        conversation = [self._as_dict(message, form) for message in form.rewrite(messages)]
        try:
            return self._tokenizer.apply_chat_template(
                conversation,
                tools=self._protected(tools) or None,
                chat_template=self._source or _TRANSCRIPT,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                tokenize=False,
                **self._protected(options or {}),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(
                f"The model's chat template refused the messages: {error!s:.300}", "prompt"
            ) from error

    def _as_dict(self, message: Message, form: _Form) -> dict[str, Any]:
        def written(part: str | ImagePart) -> tuple[str, str]:
            """Its type and its text."""
            if isinstance(part, str):
                return "text", self._encoder.protect(part, from_model=message.role == "assistant")
            if isinstance(part, VideoPart):
                return "video" if form.lists_videos else "text", self._video_placeholder
            return "image", self._placeholder

        texts = list(map(written, message.parts))
        result: dict[str, Any] = {"role": message.role, **self._protected(dict(message.fields))}
        if texts and message.role in form.listed_roles:
            result["content"] = [
                {"type": kind, "text": text} if kind == "text" else {"type": kind} for kind, text in texts
            ]
        else:
            result["content"] = "\n".join(text for _, text in texts)
        if message.tool_calls:
            result["tool_calls"] = self._protected([_call_dict(call) for call in message.tool_calls])
        return result

    def _protected(self, data: Any) -> Any:
        if isinstance(data, str):
            return self._encoder.protect(data)
        if isinstance(data, dict):
            return {self._protected(key): self._protected(value) for key, value in data.items()}
        return [self._protected(item) for item in data] if isinstance(data, list) else data


def _call_dict(call: ToolCall) -> dict[str, Any]:
    identity = {} if call.id is None else {"id": call.id}
    return {**identity, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _with_object_arguments(messages: list[Message]) -> list[Message]:
    """A call that was cut short has a text for its arguments, and Qwen3.5's template reads only objects."""

    def wrapped(call: ToolCall) -> ToolCall:
        is_object = isinstance(call.arguments, dict)
        return call if is_object else replace(call, arguments={"arguments": call.arguments})

    return [replace(message, tool_calls=tuple(map(wrapped, message.tool_calls))) for message in messages]


def _shape(message: Message) -> tuple[object, ...]:
    return message.role, tuple(map(type, message.parts)), len(message.tool_calls)


def _with_markers(messages: list[Message]) -> tuple[list[Message], set[str]]:
    numbers = count()

    def marker() -> str:
        return f"{_MARK}{next(numbers)}{_MARK}"

    call_id = "a1b2c3d4e"  # Mistral's templates insist on nine letters and digits
    marked = [
        Message(
            message.role,
            tuple(marker() if isinstance(part, str) else part for part in message.parts),
            tuple(ToolCall(call_id, marker(), {}) for _ in message.tool_calls),
            (("tool_call_id", call_id),) if message.role == "tool" else (),
        )
        for message in messages
    ]
    return marked, set(map(str, range(next(numbers))))


def _forms(with_videos: bool) -> Iterator[_Form]:
    """From the conversation as it was given to the plainest that still says everything."""
    for rewrite in (list, _one_text_each, _with_leading_system, _users_and_assistants):
        for listed_roles in (("system", "user", "assistant", "tool"), ("user",), ()):
            for lists_videos in (True, False)[: 1 + with_videos]:
                yield _Form(rewrite, listed_roles, lists_videos)


def _one_text_each(messages: list[Message]) -> list[Message]:
    """For templates that read only a message's first text."""
    return [replace(message, parts=_joined(message.parts, "\n")) for message in messages]


def _with_leading_system(messages: list[Message]) -> list[Message]:
    """For templates that read a system message only at the start. Later ones become the user's."""
    opening = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    later = [replace(m, role="user") if m.role == "system" else m for m in messages[opening:]]
    return _alternating([*messages[:opening], *later])


def _users_and_assistants(messages: list[Message]) -> list[Message]:
    """For templates that know neither system messages nor tools, or want the user to speak first."""
    plain = []
    for message in messages:
        calls = [json.dumps(_call_dict(call)["function"], ensure_ascii=False) for call in message.tool_calls]
        role = "assistant" if message.role == "assistant" else "user"
        plain.append(Message(role, (*message.parts, *calls) or ("",)))
    return _alternating(plain if plain[0].role == "user" else [Message("user", ("",)), *plain])


def _alternating(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        if turns and turns[-1].role == message.role != "tool" and not turns[-1].tool_calls:
            message = replace(message, parts=turns.pop().parts + message.parts)
        turns.append(replace(message, parts=_joined(message.parts, "\n\n")))
    return turns


def _joined(parts: tuple[str | ImagePart, ...], separator: str) -> tuple[str | ImagePart, ...]:
    joined: list[str | ImagePart] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += separator + part
        else:
            joined.append(part)
    return tuple(joined)
