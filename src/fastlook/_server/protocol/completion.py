"""A request, translated for the model."""

import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

from fastlook._engine.options import Options
from fastlook._errors import InputError
from fastlook._server.protocol.requests import CommonRequest, ResponseFormat
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Answer, Model, Piece

_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True, eq=False)
class Attachment:
    """A picture, a clip or a file as the client named it. The prompt holds only an empty place for it."""

    url: str
    param: str  # where it was in the request
    is_video: bool = False


@dataclass(frozen=True)
class PixelBounds:
    """Pictures are resized to have this many pixels, and then have sides that `step` divides."""

    least: int | None
    most: int | None
    step: int


@dataclass(frozen=True)
class Choice:
    prompt: str | list[dict[str, Any]]
    options: Options


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Writer(Protocol):
    """Writes a response, either whole or as events. `index` is a choice's."""

    def opening(self, index: int) -> bytes: ...

    def piece(self, index: int, piece: "Piece") -> bytes: ...

    def closing(self, index: int, answer: "Answer") -> bytes: ...

    def ending(self, usage: Usage) -> bytes: ...

    def whole(self, answers: Sequence["Answer"], usage: Usage) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Completion:
    choices: Sequence[Choice]
    attachments: Sequence[Attachment]
    stream: bool
    writer: Writer
    fields: Mapping[str, str]  # the request's names for the library's arguments, where they differ
    answers_per_prompt: int = 1
    bounds: PixelBounds | None = None

    def make_room(self, pages: Sequence[int]) -> None:
        """Gives each attachment as many places in the messages, which all choices share, as it has pages."""
        counts = iter(pages)
        for message in self.choices[0].prompt:
            if isinstance(message, dict) and isinstance(parts := message["content"], list):
                message["content"] = [
                    part for part in parts for _ in range(next(counts) if part["type"] == "image" else 1)
                ]

    def usage(self, answers: Sequence["Answer"]) -> Usage:
        """A prompt counts once however many answers it gets, and they are not each other's cache."""
        n = self.answers_per_prompt
        groups = [answers[start : start + n] for start in range(0, len(answers), n)]
        return Usage(
            prompt_tokens=sum(group[0].prompt_tokens for group in groups),
            cached_tokens=sum(min(answer.cached_tokens for answer in group) for group in groups),
            completion_tokens=sum(len(answer.token_ids) for answer in answers),
        )


Plan = Callable[[dict[str, Any], "Model", Settings], Completion]


def common_options(request: CommonRequest) -> Options:
    return Options(
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_k=0 if request.top_k == -1 else request.top_k,  # other servers' way to say "every token"
        top_p=request.top_p,
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=_logit_bias(request.logit_bias),
        seed=request.seed,
        stop=[text for text in request.stop or () if text] or None,
        ignore_eos=request.ignore_eos,
        skip_special_tokens=request.skip_special_tokens,
        min_tokens=request.min_tokens,
        no_repeat_ngram_size=request.no_repeat_ngram_size,
        stop_on_repeat=request.stop_on_repeat,
    )


def with_defaults(options: Options, defaults: Mapping[str, Any]) -> Options:
    return cast(
        Options, {**defaults, **{name: value for name, value in options.items() if value is not None}}
    )


def asked_format(request: CommonRequest) -> tuple[Options, dict[str, str]]:
    """The option that holds the answer to a format, and the field that asked for it."""
    structured = request.structured_outputs
    if structured.grammar or structured.structural_tag:
        raise InputError("structured_outputs takes json, json_object, regex or choice.", "structured_outputs")
    spellings: list[tuple[str, str, Any]] = [
        ("response_format", "json_schema", _schema(request.response_format)),
        ("guided_json", "json_schema", request.guided_json),
        ("structured_outputs", "json_schema", structured.definition),
        ("structured_outputs", "json_schema", _ANY_OBJECT if structured.json_object else None),
        ("regex", "regex", request.regex),
        ("guided_regex", "regex", request.guided_regex),
        ("structured_outputs", "regex", structured.regex),
        ("choices", "choices", request.choices),
        ("guided_choice", "choices", request.guided_choice),
        ("structured_outputs", "choices", structured.choice),
    ]
    asked = sorted(
        (each for each in spellings if each[2] is not None), key=lambda each: each[2] is _ANY_OBJECT
    )
    if not asked:
        return {}, {}
    (field, option, value), *others = asked
    for other_field, other_option, other in others:  # clients often say one thing in two ways
        if other_option != option or (other != value and other is not _ANY_OBJECT):
            raise InputError(f"{field} and {other_field} ask for two formats. Give only one.", other_field)
    return cast(Options, {option: value}), {} if field == option else {option: field}


def for_choice(options: Options, index: int) -> Options:
    """Each of a prompt's `n` answers needs its own seed, or all would be the same."""
    seed = options.get("seed")
    return options if seed is None else {**options, "seed": (seed + index) % 2**63}


def _logit_bias(bias: dict[str, Any] | None) -> dict[int, float] | None:
    if not bias:
        return None
    try:
        return {int(token): value for token, value in bias.items()}
    except ValueError:
        raise InputError("The keys of logit_bias must be token ids.", "logit_bias") from None


def _schema(wanted: ResponseFormat | None) -> dict[str, Any] | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return _ANY_OBJECT
    if wanted.json_schema is None:
        raise InputError("response_format of type json_schema needs json_schema.schema.", "response_format")
    return wanted.json_schema.definition


def new_call_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates accept when the id comes back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
