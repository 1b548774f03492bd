"""Chat messages in OpenAI's or transformers' style, checked and brought to one form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from fastlook._errors import InputError
from fastlook._models.video import FrameSampling

LOW_DETAIL_TOKENS = 128  # one tile for families that tile, about 360 x 360 pixels for the others

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_VIDEO_TYPES = ("video", "video_url", "input_video")
_VIDEO_KEYS = ("video", "video_url", "url", "path")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64")
_MOST_SAMPLING = {"fps": 1000, "max_frames": 4096, "max_video_tokens": 10**9}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content")


@dataclass(frozen=True, eq=False)
class ImagePart:
    source: Any  # None for a slot that `images=` fills
    max_tokens: int | None = None


@dataclass(frozen=True, eq=False)
class VideoPart(ImagePart):
    sampling: tuple[tuple[str, Any], ...] = ()  # the fields of `FrameSampling` that it sets for itself


@dataclass(frozen=True)
class ToolCall:
    id: str | None
    name: str
    arguments: Any  # plain JSON data


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    parts: tuple[str | ImagePart, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    fields: tuple[tuple[str, str], ...] = ()  # other keys that templates read


def read_messages(prompt: object, images: list[Any], videos: Sequence[Any] = ()) -> list[Message]:
    """The conversation, with every image and clip in its place."""
    if isinstance(prompt, str):
        return [
            Message(
                "user", (*map(ImagePart, images), *map(VideoPart, videos), checked_text(prompt, "The prompt"))
            )
        ]
    if not isinstance(prompt, list | tuple):
        raise _refusal(f"The prompt must be a string or a list of messages, not {_kind(prompt)}.")
    if not prompt:
        raise _refusal("The list of messages is empty. Give at least one message.")
    messages = [_read_message(item, f"messages[{i}]") for i, item in enumerate(prompt)]
    return _place(_place(messages, images, ImagePart, "image"), videos, VideoPart, "video")


def image_parts(messages: list[Message]) -> list[ImagePart]:
    return [part for message in messages for part in message.parts if type(part) is ImagePart]


def video_parts(messages: list[Message]) -> list[VideoPart]:
    return [part for message in messages for part in message.parts if isinstance(part, VideoPart)]


def has_video_part(prompt: object) -> bool:
    """A look at messages that have not been checked."""
    messages = prompt if isinstance(prompt, list | tuple) else ()
    contents = (each.get("content") for each in messages if isinstance(each, Mapping))
    parts = (part for content in contents if isinstance(content, list | tuple) for part in content)
    return any(
        isinstance(part, Mapping) and any(key in part or part.get("type") == key for key in _VIDEO_TYPES)
        for part in parts
    )


def read_sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `FrameSampling` that are given, checked."""
    sampling = {name: given[name] for name in FrameSampling._fields if given.get(name) is not None}
    for name, value in sampling.items():
        kind, words = (Real, "a number") if name == "fps" else (Integral, "a whole number")
        most = _MOST_SAMPLING[name]
        is_of_kind = isinstance(value, kind) and not isinstance(value, bool)
        if not is_of_kind or not 0 < value <= most:
            raise InputError(f"{name} must be {words} above 0, and at most {most:,}.", name)
    return {name: float(value) if name == "fps" else int(value) for name, value in sampling.items()}


def checked_text(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise _refusal(f"{where} must be a string, not {_kind(text)}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise _refusal(
            f"{where} is not valid Unicode: it has half of a surrogate pair at character {error.start}. "
            "Decode the text as UTF-8, or remove that character."
        ) from None
    return text


def plain_json(value: object, where: str, param: str) -> Any:
    """A copy made of JSON's own types alone, which is all that a template may be shown."""
    try:
        return json.loads(json.dumps(value, ensure_ascii=False, default=_as_dict).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} must be JSON data: {error}.", param) from None


def _as_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):  # the OpenAI client's objects
        return value.model_dump()
    raise TypeError(f"found {_kind(value)}")


def _fields(value: object, where: str) -> dict[str, Any]:
    try:
        return {key: item for key, item in _as_dict(value).items() if item is not None}
    except TypeError:
        raise _refusal(f"{where} must be a dict, not {_kind(value)}.") from None


def _read_message(value: object, where: str) -> Message:
    message = _fields(value, where)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise _refusal(
            f"{where} has the role {_shown(role)}. Use system, developer, user, assistant or tool."
        )
    calls = message.get("tool_calls", [message["function_call"]] if "function_call" in message else [])
    if not isinstance(calls, list | tuple):
        raise _refusal(f"{where}.tool_calls must be a list, not {_kind(calls)}.")
    content = message.get("content", message.get("refusal"))
    if content is None and role != "assistant":
        raise _refusal(f"{where} has no content.")
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list | tuple | None):
        raise _refusal(f"{where}.content must be a string or a list of parts, not {_kind(content)}.")
    if isinstance(message.get("reasoning"), str):  # the name of `Answer`'s field, and vLLM's
        message.setdefault("reasoning_content", message["reasoning"])
    parts = [_read_part(part, f"{where}.content[{i}]") for i, part in enumerate(content or ())]
    return Message(
        _ROLES[role],
        () if calls and parts == [""] else tuple(parts),
        tuple(_read_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)),
        tuple((key, checked_text(message[key], f"{where}.{key}")) for key in _PASSED_ON if key in message),
    )


def _read_part(value: object, where: str) -> str | ImagePart:
    if isinstance(value, str):
        return checked_text(value, where)
    part = _fields(value, where)
    kind = part.get(
        "type", next((key for key in ("text", "image", "image_url", *_VIDEO_TYPES) if key in part), None)
    )
    if isinstance(kind, str) and kind in _TEXT_TYPES:
        return checked_text(part.get("text", part.get("refusal")), f"{where}.text")
    if isinstance(kind, str) and kind in _VIDEO_TYPES:
        return _read_video(part, kind, where)
    if not isinstance(kind, str) or kind not in _IMAGE_TYPES:
        raise _refusal(f"{where} has the type {_shown(kind)}. Only text, image and video parts can be read.")
    key = next((key for key in _SOURCE_KEYS if key in part), None)
    source, detail = part.get(key or ""), part.get("detail")
    if isinstance(source, Mapping):
        detail = detail if source.get("detail") is None else source["detail"]
        source = source.get("url")
    if source is None and (key or kind != "image"):
        raise _refusal(f"{where} has no url.")
    if key == "base64" and isinstance(source, str) and not source.startswith("data:"):
        source = f"data:image/*;base64,{source}"
    if not isinstance(detail, str | None) or detail not in (None, "", "auto", "low", "high", "original"):
        raise _refusal(f"{where} has the detail {_shown(detail)}. Use auto, low or high.")
    return ImagePart(source, LOW_DETAIL_TOKENS if detail == "low" else None)


def _read_video(part: dict[str, Any], kind: str, where: str) -> VideoPart:
    key = next((key for key in _VIDEO_KEYS if key in part), None)
    source = part.pop(key or "", None)
    if isinstance(source, Mapping):
        part |= _fields(source, where)
        source = part.pop("url", None)
    if source is None and (key or kind != "video"):
        raise _refusal(f"{where} has no url.")
    if unknown := part.keys() - {"type", *FrameSampling._fields}:
        known = ", ".join(FrameSampling._fields)
        raise _refusal(f"{where} sets {_shown(min(map(str, unknown)))}. A video part may set {known}.")
    return VideoPart(source, sampling=tuple(read_sampling(part).items()))


def _read_call(value: object, where: str) -> ToolCall:
    call = _fields(value, where)
    function = _fields(call.get("function", call), f"{where}.function")
    arguments = plain_json(function.get("arguments"), f"{where}.arguments", "prompt") or {}
    if isinstance(arguments, str):  # OpenAI's style; templates expect the object itself
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            checked_text(arguments, f"{where}.arguments")  # a call that was cut short is shown as it was
    return ToolCall(
        checked_text(call["id"], f"{where}.id") if "id" in call else None,
        checked_text(function.get("name"), f"{where}.name"),
        plain_json(arguments, f"{where}.arguments", "prompt"),
    )


def _place(
    messages: list[Message], sources: Sequence[Any], kind: type[ImagePart], name: str
) -> list[Message]:
    """Fills the slots in order. Sources left over go before the last user message's text."""
    slots = sum(type(part) is kind and part.source is None for message in messages for part in message.parts)
    if slots > len(sources):
        raise InputError(
            f"The messages have {slots} {name} slot(s), but {len(sources)} {name}(s) were given.", f"{name}s"
        )
    if not sources:
        return messages
    remaining = iter(sources)

    def filled(part: str | ImagePart) -> str | ImagePart:
        if type(part) is kind and part.source is None:
            return replace(part, source=next(remaining))
        return part

    messages = [replace(message, parts=tuple(map(filled, message.parts))) for message in messages]
    if extra := tuple(map(kind, remaining)):
        last = max((i for i, message in enumerate(messages) if message.role == "user"), default=None)
        if last is None:
            return [*messages, Message("user", extra)]
        parts = messages[last].parts
        at = next((i for i, part in enumerate(parts) if isinstance(part, str)), len(parts))
        messages[last] = replace(messages[last], parts=(*parts[:at], *extra, *parts[at:]))
    return messages


def _shown(value: object) -> str:
    return repr(value[:40]) if isinstance(value, str) else _kind(value)


def _kind(value: object) -> str:
    return "None" if value is None else type(value).__name__


def _refusal(message: str) -> InputError:
    return InputError(message, "prompt")
