"""/v1/completions: continue raw text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fastlook._errors import InputError
from fastlook._server.engine_facts import spelled_prompt
from fastlook._server.protocol.completion import (
    Choice,
    Completion,
    asked_format,
    common_options,
    for_choice,
    with_defaults,
)
from fastlook._server.protocol.envelope import TEXT_SLOT, Envelope, finite
from fastlook._server.protocol.requests import TextRequest
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Answer, Model, Piece, TokenLogprob

_DEFAULT_TOKENS = 16  # OpenAI's, on this route
_FOR_CHAT = ("thinking", "max_thinking_tokens", "template_options")


def plan_text(fields: dict[str, Any], model: "Model", settings: Settings) -> Completion:
    request = TextRequest.read(fields)
    scores_prompt, only_echoes = (
        request.echo and request.logprobs is not None,
        request.echo and request.max_tokens == 0,
    )
    if request.stream and (scores_prompt or only_echoes):
        raise InputError("echo cannot be streamed with logprobs or max_tokens=0. Leave stream out.", "echo")
    constraint, names = asked_format(request)
    defaults = {name: value for name, value in settings.defaults.items() if name not in _FOR_CHAT}
    options = with_defaults(common_options(request) | constraint, {"max_tokens": _DEFAULT_TOKENS, **defaults})
    options.update({"raw": True, "logprobs": request.logprobs})
    if scores_prompt:
        options["prompt_logprobs"] = request.logprobs
    if only_echoes:
        options["max_tokens"] = 1  # which is dropped
    envelope = Envelope(request, settings.served_name or model.name, id_prefix="cmpl", kind="text_completion")
    choices: list[Choice] = []
    for number, prompt in enumerate(request.prompt):
        text = prompt if isinstance(prompt, str) else spelled_prompt(model, prompt, f"prompt[{number}]")
        for index in range(request.n):
            writer = TextWriter(envelope, len(choices), text, echo=request.echo, answers=not only_echoes)
            envelope.choices.append(writer)
            choices.append(Choice(prompt, for_choice(options, index)))
    return Completion(choices, (), request.stream, envelope, names | {"images": "prompt"}, request.n)


class TextWriter:
    def __init__(self, envelope: Envelope, index: int, prompt: str, *, echo: bool, answers: bool) -> None:
        self._answers = answers
        self._envelope = envelope
        self._index = index
        self._echoed = prompt if echo else ""
        self._offset = len(prompt)
        self._template = envelope.template(self._choice(TEXT_SLOT))

    def opening(self) -> bytes:
        return self._template.fill(self._echoed) if self._echoed else b""

    def piece(self, piece: "Piece") -> bytes:
        if not piece.logprobs:
            return self._template.fill(piece)
        return self._envelope.chunk(self._choice(piece, piece.logprobs))

    def closing(self, answer: "Answer") -> bytes:
        return self._envelope.chunk(self._choice("", finish_reason=answer.finish_reason))

    def whole(self, answer: "Answer") -> dict[str, Any]:
        if not self._answers:
            answer = replace(answer, text="", logprobs=None, finish_reason="length")
        choice = self._choice(self._echoed + answer.text, answer.logprobs or (), answer.finish_reason)
        if answer.prompt_logprobs:
            before, after = self._of_prompt(answer.prompt_logprobs), choice["logprobs"] or {}
            choice["logprobs"] = {key: values + after.get(key, []) for key, values in before.items()}
        return choice

    def _of_prompt(self, scored: Sequence["TokenLogprob | None"]) -> dict[str, list[Any]]:
        """Nothing predicts the first token. Its text is what the others leave of the prompt."""
        tokens = [token for token in scored if token]
        rest = bytes(byte for token in tokens for byte in token.utf8)
        whole = self._echoed.encode()
        first = whole.removesuffix(rest).decode(errors="replace") if whole.endswith(rest) else ""
        self._offset = len(first)
        others = self._logprobs(tokens)
        return {key: [own, *others[key]] for key, own in zip(others, (first, None, None, 0), strict=True)}

    def _choice(
        self, text: str, tokens: Sequence["TokenLogprob"] = (), finish_reason: str | None = None
    ) -> dict[str, Any]:
        logprobs = self._logprobs(tokens) if tokens else None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprobs(self, tokens: Sequence["TokenLogprob"]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [_best_by_text(token) for token in tokens],
            "text_offset": offsets,
        }


def _best_by_text(token: "TokenLogprob") -> dict[str, float]:
    """Tokens that are parts of characters can share a text. The likeliest keeps it."""
    best: dict[str, float] = {}
    for other in (*token.top, token):
        best.setdefault(other.text, finite(other.logprob))
    return best
