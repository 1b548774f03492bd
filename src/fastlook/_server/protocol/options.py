"""The request fields that both routes share, as the model's options."""

from typing import Any

from fastlook._engine.options import Options
from fastlook._errors import InputError
from fastlook._server.protocol.requests import CommonRequest, ResponseFormat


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
        json_schema=_schema(request.response_format),
        regex=request.regex,
        choices=request.choices,
    )


def for_choice(options: Options, index: int) -> Options:
    """Each of a prompt's `n` answers needs its own seed, or all would be the same."""
    seed = options.get("seed")
    return options if seed is None else {**options, "seed": (seed + index) % 2**63}


def _logit_bias(bias: dict[str, float] | None) -> dict[int, float] | None:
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
        return {"type": "object"}
    if wanted.json_schema is None:
        raise InputError("response_format of type json_schema needs json_schema.schema.", "response_format")
    return wanted.json_schema.definition
