"""A client's messages, rebuilt for the model.

The library opens any path or URL that it finds in a message. So nothing is passed on as it came:
each message is written anew from known fields, with an empty slot where an image was.
"""

from collections.abc import Sequence
from typing import Any

from fastlook._errors import InputError
from fastlook._server.protocol.completion import ImageLink
from fastlook._server.protocol.requests import Message, Part


def rebuild_messages(messages: Sequence[Message]) -> tuple[list[dict[str, Any]], list[ImageLink]]:
    links: list[ImageLink] = []
    return [_message(message, f"messages[{i}]", links) for i, message in enumerate(messages)], links


def _message(message: Message, where: str, links: list[ImageLink]) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise InputError(f"{where}.content is missing.", f"{where}.content")
    parts = [_part(part, f"{where}.content[{i}]", links) for i, part in enumerate(message.content or ())]
    return {
        "role": message.role,
        "content": parts or "",
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [call.model_dump() for call in message.tool_calls],
    }


def _part(part: Part, where: str, links: list[ImageLink]) -> dict[str, Any]:
    if part.type in ("text", "refusal"):
        text = part.text if part.type == "text" else part.refusal
        if text is None:
            raise InputError(f"{where}.{part.type} is missing.", f"{where}.{part.type}")
        return {"type": "text", "text": text}
    url = part.image_url.url if part.image_url else part.image or part.url
    if not url:
        raise InputError(f"{where} has no image. Put a data URL in image_url.url.", where)
    links.append(ImageLink(url, where))
    return {"type": "image", "detail": part.image_url.detail if part.image_url else None}
