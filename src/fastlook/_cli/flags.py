"""The library's options as flags of the same names, declared once for every command."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

import fastlook
from fastlook._engine.options import DEFAULT_MODEL, flag_name
from fastlook._errors import InputError
from fastlook._limits import Limits

Command = Callable[..., None]


@dataclass(frozen=True)
class Flag:
    kind: Any  # the type that Typer parses
    metavar: str | None
    help: str
    convert: Callable[[Any], Any] | None = None  # from the parsed value to the library's; raises ValueError
    negatable: bool = False  # has a --no- form


def _read_json(file_or_json: str) -> Any:
    if file_or_json.lstrip().startswith(("{", "[")):
        name, content = "the value", file_or_json.encode(errors="surrogateescape")
    else:
        try:
            name, content = file_or_json, Path(file_or_json).expanduser().read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read {file_or_json}: {error.strerror}.") from None
    try:
        return json.loads(content)  # given bytes, it knows BOMs and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None


def _read_biases(pairs: list[str]) -> dict[int, float]:
    biases = {}
    for pair in pairs:
        token, _, bias = pair.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise ValueError(f"{pair!r} is not a token id and a number, as in 42=-5.") from None
    return biases


def _read_labels(given: list[str]) -> list[str]:
    return [label.strip() for label in given[0].split(",")] if len(given) == 1 else given


def _read_adapters(pairs: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, _, place = pair.partition("=")
        if not name or not place or name in adapters:
            raise ValueError(f"{pair!r} must be a new name and its adapter, as in legal=./lora.")
        adapters[name] = place
    return adapters


def _read_memory(size: str) -> int | str:
    return int(size) if size.isdecimal() else size


LOAD_FLAGS = {
    "model": Flag(str, "NAME", f"A hub name or a checkpoint folder. Default: {DEFAULT_MODEL}."),
    "device": Flag(str, "NAME", "cpu, cuda or cuda:N. Default: cuda where there is one."),
    "dtype": Flag(str, "NAME", "bfloat16, float16 or float32."),
    "context": Flag(int, "N", "Most tokens in a prompt and its answer. Default: the most that fit."),
    "quantize": Flag(str, "KIND", "Quantize the decoder while it loads: int8, int4 or fp8."),
    "group_size": Flag(int, "N", "Weights that share one scale when quantizing."),
    "kv_dtype": Flag(str, "KIND", "fp8 holds keys and values in about half the bytes."),
    "max_memory": Flag(str, "SIZE", "Most device memory to use, such as 12GiB.", _read_memory),
    "adapter": Flag(str, "NAME", "A LoRA adapter to merge into the model."),
    "vision_tower": Flag(str, "NAME", "The vision tower, for a checkpoint that keeps it elsewhere."),
    "projector": Flag(str, "PATH", "The projector's weights, for a checkpoint that keeps them elsewhere."),
}

# What only `fastlook.load` does, and not the commands that load a model in their own way.
RUNNING_FLAGS = {
    "draft": Flag(
        str, "NAME", "Draft tokens with mtp, ngram, int4, a head or a smaller model. Answers stay the same."
    ),
    "speculate": Flag(int, "N", "The most tokens drafted at a time. Default: 3 to 7, by the drafter."),
    "tensor_parallel": Flag(int, "N", "Split the decoder over N GPUs, or N processes on a CPU."),
    "compile": Flag(bool, None, "Run on torch.compile instead of fastlook's kernels. Loads slowly."),
}

LIMIT_FLAGS = {
    field.name: Flag(int, "N", f"Limit on {field.name[4:].replace('_', ' ')}. Default: {field.default}.")
    for field in fields(Limits)
}

GENERATE_FLAGS = {
    "max_tokens": Flag(int, "N", "Most tokens in an answer. Default: until the model or the context ends."),
    "min_tokens": Flag(int, "N", "Fewest tokens before the model or --stop may end an answer."),
    "temperature": Flag(float, "X", "0 is greedy. Sampling defaults come from the checkpoint."),
    "top_k": Flag(int, "N", "Sample from the N likeliest tokens; 0 keeps all."),
    "top_p": Flag(float, "X", "Sample from the likeliest tokens whose probabilities add up to X."),
    "min_p": Flag(float, "X", "Drop tokens that are less than X times as likely as the best."),
    "repetition_penalty": Flag(float, "X", "Above 1, discourages tokens that have appeared."),
    "presence_penalty": Flag(float, "X", "Taken from the logit of a token that is in the answer."),
    "frequency_penalty": Flag(float, "X", "Taken from a token's logit for each time it is in the answer."),
    "no_repeat_ngram_size": Flag(int, "N", "No run of N tokens comes twice, even in a table."),
    "logit_bias": Flag(list[str], "ID=X", "Add X to a token's logit. May be repeated.", _read_biases),
    "seed": Flag(int, "N", "Makes sampling repeatable."),
    "stop": Flag(list[str], "TEXT", "End the answer before this text. May be repeated."),
    "stop_on_repeat": Flag(bool, None, "End an answer that has fallen into a cycle.", negatable=True),
    "logprobs": Flag(int, "N", "Report log-probabilities, with the N likeliest tokens at each place."),
    "prompt_logprobs": Flag(int, "N", "The same for the tokens of the prompt."),
    "ignore_eos": Flag(bool, None, "Go on past the model's end tokens."),
    "skip_special_tokens": Flag(
        bool, None, "Leave special tokens out of the text, as by default.", negatable=True
    ),
    "max_image_tokens": Flag(int, "N", "Most tokens for each image. Fewer are faster and show less detail."),
    "fps": Flag(float, "X", "Frames to take for each second of a clip. Default: the checkpoint's."),
    "max_frames": Flag(int, "N", "Most frames to take from each clip."),
    "max_video_tokens": Flag(int, "N", "Most tokens for each clip's frames."),
    "raw": Flag(bool, None, "Take the prompt as it is, with no chat template."),
    "thinking": Flag(bool, None, "Think before answering. Default: the model's way.", negatable=True),
    "max_thinking_tokens": Flag(int, "N", "Close the thoughts after N tokens, and let the answer follow."),
    "template_options": Flag(str, "FILE", "The chat template's variables: a JSON file, or JSON.", _read_json),
    "tools": Flag(str, "FILE", "OpenAI-style tool definitions: a JSON file, or JSON.", _read_json),
    "json_schema": Flag(str, "FILE", "The answer follows this schema: a JSON file, or JSON.", _read_json),
    "regex": Flag(str, "PATTERN", "The answer matches this regular expression."),
    "choices": Flag(list[str], "TEXT", "The answer is one of these. Repeat it for each choice."),
    "labels": Flag(
        list[str], "A,B", "Give each label's probability. Or repeat it for each label.", _read_labels
    ),
}

_DEFAULTS = (
    *("max_tokens", "max_image_tokens", "temperature", "top_k", "top_p", "min_p", "skip_special_tokens"),
    *(
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
        "no_repeat_ngram_size",
        "stop_on_repeat",
    ),
    *("thinking", "max_thinking_tokens", "template_options"),
    *("fps", "max_frames", "max_video_tokens"),
)


def with_load_flags(command: Command) -> Command:
    """Give `command` the argument `loading`: keyword arguments for `fastlook.load`, of the flags given."""
    return _with_flags(command, "loading", LOAD_FLAGS | RUNNING_FLAGS | LIMIT_FLAGS, _gather_loading)


def with_serving_flags(command: Command) -> Command:
    """`with_load_flags`, and adapters that each request chooses among."""
    lora = Flag(
        list[str],
        "NAME=PATH",
        "Serve an adapter, unmerged, as the model NAME. May be repeated.",
        _read_adapters,
    )
    return _with_flags(
        command, "loading", LOAD_FLAGS | RUNNING_FLAGS | {"lora": lora} | LIMIT_FLAGS, _gather_loading
    )


def with_checkpoint_flags(command: Command) -> Command:
    """`with_load_flags` without `RUNNING_FLAGS`."""
    return _with_flags(command, "loading", LOAD_FLAGS | LIMIT_FLAGS, _gather_limits)


def with_drafting_flags(command: Command) -> Command:
    """`with_checkpoint_flags`, and those of drafts."""
    drafting = {name: RUNNING_FLAGS[name] for name in ("draft", "speculate")}
    return _with_flags(command, "loading", LOAD_FLAGS | drafting | LIMIT_FLAGS, _gather_limits)


def with_generate_flags(command: Command) -> Command:
    """Give `command` the argument `options`: keyword arguments for `generate`, of the flags given."""
    return _with_flags(command, "options", GENERATE_FLAGS, dict)


def with_default_flags(command: Command) -> Command:
    """Give `command` the argument `defaults`: those of `generate`'s that make sense for every request."""
    return _with_flags(command, "defaults", {name: GENERATE_FLAGS[name] for name in _DEFAULTS}, dict)


def _gather_loading(given: dict[str, Any]) -> dict[str, Any]:
    loading = {"adapters" if name == "lora" else name: value for name, value in _gather_limits(given).items()}
    is_follower = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"
    if is_follower and loading.get("tensor_parallel", 1) > 1:
        fastlook.load(**loading)  # serves rank 0 and exits, before the command can take its port or files
    return loading


def _gather_limits(given: dict[str, Any]) -> dict[str, Any]:
    limits = {name: given.pop(name) for name in LIMIT_FLAGS if name in given}
    return given | {"limits": Limits(**limits)} if limits else given


def _with_flags(
    command: Command,
    argument: str,
    flags: Mapping[str, Flag],
    gather: Callable[[dict[str, Any]], dict[str, Any]],
) -> Command:
    """Typer reads a command's signature, so swap `argument` in it for one parameter a flag."""
    signature = inspect.signature(command, eval_str=True)
    kept = [each for each in signature.parameters.values() if each.name != argument]
    own_names = {each.name for each in kept}  # a command may declare a flag itself, to give it more meaning
    added = {name: flag for name, flag in flags.items() if name not in own_names}
    parameters = kept + [_parameter(name, flag) for name, flag in added.items()]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        given = {}
        for name, flag in added.items():
            value = values.pop(name)
            if value is not None and value != []:
                given[name] = _converted(name, flag, value)
        command(**values, **{argument: gather(given)})

    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    spelling = flag_name(name) + (f"/{flag_name('no_' + name)}" if flag.negatable else "")
    option = typer.Option(spelling, metavar=flag.metavar, help=flag.help, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[flag.kind | None, option]
    )


def _converted(name: str, flag: Flag, value: Any) -> Any:
    try:
        return flag.convert(value) if flag.convert else value
    except ValueError as error:
        raise InputError(f"{flag_name(name)}: {error}", name) from None
