"""What programs can depend on. `python -m tests.released.surface` prints it, to pin a new release."""

import dataclasses
import inspect
import json

import typer.main

import fastlook
from fastlook._cli.app import app
from fastlook._engine.options import Options
from fastlook._server.app import create_app
from fastlook._server.protocol.requests import ChatRequest, TextRequest
from fastlook._server.speech import SpeechRequest
from fastlook._speech.model import SpeakOptions
from tests.support.checkpoints import tiny_checkpoint

_PROTOCOLS = {f"__{name}__" for name in "init call enter exit aenter aexit iter next aiter anext".split()}  # noqa: SIM905


def parameters(name, function):
    """One fact for each argument: its default, and its place if it can be passed by position."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"{name}({each.kind.description})"
        else:
            where = "" if each.kind is each.KEYWORD_ONLY else f"{place}: "
            yield f"{name}({where}{each.name}{'' if each.default is each.empty else f'={each.default!r}'})"


def members(name, value):
    yield name
    if not inspect.isclass(value):
        yield from parameters(name, value)
        return
    yield from (f"{name} is {base.__name__}" for base in value.__mro__[1:-1] if base.__name__[0] != "_")
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    for member, found in inspect.getmembers(value):
        is_ours = str(getattr(found, "__module__", "")).startswith("fastlook")
        if member == "__init__" and name in ("Model", "Stream", "AsyncStream"):  # only fastlook makes these
            continue
        if member[0] != "_" or (member in _PROTOCOLS and is_ours):
            if inspect.isfunction(found):
                yield from members(f"{name}.{member}", found)
            elif not callable(found):
                yield f"{name}.{member}"


def library(model):
    for name in fastlook.__all__:
        yield from members(name, getattr(fastlook, name))
    yield from members("compat.HFGenerator", fastlook.compat.HFGenerator)
    yield from (f"Model.{name}" for name in vars(model) if name[0] != "_")
    yield from (f"generate({name}=)" for name in Options.__annotations__)
    yield from (f"speak({name}=)" for name in SpeakOptions.__annotations__)


def commands():
    root = typer.main.get_command(app)
    for name, command in {"fastlook": root, **root.commands}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"{name} argument {place}" for place in range(len(arguments)))
        for option in (each for each in command.params if each not in arguments):
            takes = "" if option.is_flag else " VALUE"
            yield from (f"{name} {flag}{takes}" for flag in option.opts + option.secondary_opts)


def routes(model):
    for route in create_app(model).routes:
        yield from (f"{method} {route.path}" for method in route.methods)
    for route, body in (("chat", ChatRequest), ("completions", TextRequest), ("speech", SpeechRequest)):
        yield from (f"{route} field {name}" for name in body.model_fields)


def surface():
    with fastlook.load(tiny_checkpoint("llama"), device="cpu", dtype="float32") as model:
        return sorted({*library(model), *commands(), *routes(model)})


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
