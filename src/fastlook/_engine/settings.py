"""Checks a request's options and fills in their defaults."""

import difflib
import math
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from fastlook._engine.options import Options
from fastlook._errors import InputError, LimitError
from fastlook._models.video import FrameSampling
from fastlook._prompt.messages import read_sampling
from fastlook._prompt.thinking import SWITCH
from fastlook._runtime.sampling import NEVER, Sampling

_MAX_LOGPROBS = 20
_MAX_NGRAM = 256  # each token of the prompt costs this much work
_MAX_STOP_STRINGS = 256  # each is searched for after every token, on the thread that all requests share


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    max_tokens: int | None
    prompt_logprobs: int | None
    max_image_tokens: int | None
    frames: FrameSampling
    stop: tuple[str, ...]
    stop_on_repeat: bool
    ignore_eos: bool
    skip_special_tokens: bool
    raw: bool
    has_tools: bool
    continue_final_message: bool
    thinking: bool | None
    max_thinking_tokens: int | None
    template_options: dict[str, Any]  # with the switch for `thinking`
    formats: dict[str, Any]  # those given of json_schema, regex and choices


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a number that long"


def whole_number(name: str, value: Any, low: float, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a whole number {span}, not {_shown(value)}.", name)
    return int(value)


def _number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {_shown(value)}.", name)
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {_shown(value)}.", name)
    return value


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(text, str) and text for text in strings):
        raise InputError(
            f"stop must be a string or a list of strings, none empty, not {_shown(value)}.", "stop"
        )
    if len(strings) > _MAX_STOP_STRINGS:
        raise LimitError(f"stop has {len(strings):,} strings. Give at most {_MAX_STOP_STRINGS}.", "stop")
    return tuple(strings)


def _biases(value: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not {_shown(value)}.", "logit_bias")
    try:
        return {
            whole_number("a token id", _from_json_key(token), 0, vocab_size - 1): _number(
                "a bias", bias, -100, 100
            )
            for token, bias in value.items()
        }
    except InputError as error:
        raise InputError(f"In logit_bias, {error}", "logit_bias") from None


def _from_json_key(key: Any) -> Any:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _template_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = given.get("template_options", {})
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise InputError(
            f"template_options must map names to values, not {_shown(options)}.", "template_options"
        )
    if options and given.get("raw"):
        raise InputError(
            "template_options are for the chat template, so they cannot go with raw=True.", "template_options"
        )
    if not isinstance(switch := options.get(SWITCH), bool | None):
        raise InputError(
            f"In template_options, {SWITCH} must be True or False, not {_shown(switch)}.", "template_options"
        )
    if "thinking" not in given:
        return dict(options)
    if _flag("thinking", given["thinking"]) != switch and switch is not None:
        raise InputError(f"thinking and template_options' {SWITCH} disagree. Give one of them.", "thinking")
    return {**options, SWITCH: given["thinking"]}


def read_settings(options: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int) -> Settings:
    for name in options.keys() - Options.__annotations__.keys():
        close = difflib.get_close_matches(str(name), Options.__annotations__, 1)
        hint = (
            f"Did you mean {close[0]}?" if close else f"The options are {', '.join(Options.__annotations__)}."
        )
        raise InputError(f"There is no option {_shown(name)}. {hint}", str(name))
    given = {name: value for name, value in options.items() if value is not None}
    if not defaults.get("temperature") and given.keys() & {"top_k", "top_p", "min_p"}:
        given.setdefault("temperature", 1.0)  # greedy decoding would ignore what was asked for
    values = {**defaults, **given}

    def optional(name: str, low: int, high: float = math.inf) -> int | None:
        return whole_number(name, values[name], low, high) if name in values else None

    def number(name: str, default: float, low: float, high: float) -> float:
        return _number(name, values.get(name, default), low, high)

    suppressed = {token: NEVER for token in defaults.get("suppress_tokens", ()) if 0 <= token < vocab_size}
    seed = optional("seed", -(2**63), 2**64 - 1)
    sampling = Sampling(
        seed=secrets.randbits(64) if seed is None else seed,
        temperature=number("temperature", 0, 0, 100),
        top_k=min(optional("top_k", 0) or 0, vocab_size),
        top_p=number("top_p", 1, 0, 1),
        min_p=number("min_p", 0, 0, 1),
        repetition_penalty=number("repetition_penalty", 1, 0.01, 100),
        presence_penalty=number("presence_penalty", 0, -2, 2),
        frequency_penalty=number("frequency_penalty", 0, -2, 2),
        logit_bias=suppressed | _biases(values.get("logit_bias", {}), vocab_size),
        logprobs=optional("logprobs", 0, _MAX_LOGPROBS),
        no_repeat_ngram_size=optional("no_repeat_ngram_size", 0, _MAX_NGRAM) or 0,
        min_tokens=optional("min_tokens", 0) or 0,
    )
    max_tokens = optional("max_tokens", 1)
    if "min_tokens" in given and sampling.min_tokens > (max_tokens or math.inf):
        raise InputError(
            f"min_tokens is above max_tokens ({max_tokens}). Lower it, or raise that.", "min_tokens"
        )
    template_options = _template_options(given)
    return Settings(
        sampling=sampling,
        max_tokens=max_tokens,
        prompt_logprobs=optional("prompt_logprobs", 0, _MAX_LOGPROBS),
        max_image_tokens=optional("max_image_tokens", 1),
        frames=FrameSampling(**read_sampling(values)),
        stop=_stop_strings(values.get("stop", ())),
        stop_on_repeat=_flag("stop_on_repeat", values.get("stop_on_repeat", False)),
        ignore_eos=_flag("ignore_eos", values.get("ignore_eos", False)),
        skip_special_tokens=_flag("skip_special_tokens", values.get("skip_special_tokens", True)),
        raw=_flag("raw", values.get("raw", False)),
        has_tools="tools" in given,
        continue_final_message=_flag("continue_final_message", values.get("continue_final_message", False)),
        thinking=template_options.get(SWITCH),
        max_thinking_tokens=optional("max_thinking_tokens", 0),
        template_options=template_options,
        formats={name: given[name] for name in ("json_schema", "regex", "choices") if name in given},
    )
