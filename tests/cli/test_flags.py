import dataclasses
import inspect
import json
import subprocess

import pytest
import typer
from typer.testing import CliRunner

import fastlook
from fastlook._cli.app import app
from fastlook._cli.flags import with_generate_flags, with_load_flags
from fastlook._engine.options import Options, flag_name
from tests.support.command import run, start


def parsed(*arguments):
    seen = {}
    probe = typer.Typer()

    @probe.command()
    @with_load_flags
    @with_generate_flags
    def command(*, loading: dict, options: dict):
        seen.update(loading=loading, options=options)

    CliRunner().invoke(probe, list(arguments), catch_exceptions=False)
    return seen


@pytest.mark.parametrize("command", ["ask", "chat", "batch"])
def test_every_library_option_is_a_flag(command):
    loading = set(inspect.signature(fastlook.load).parameters) - {"limits", "adapters"}  # only serve chooses
    limits = {field.name for field in dataclasses.fields(fastlook.Limits)}
    parameters = typer.main.get_command(app).commands[command].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    options = set(Options.__annotations__) - {"continue_final_message", "videos"}  # these are not settings
    assert {flag_name(name) for name in loading | limits | options} - flags == set()


def test_flags_that_are_not_given_leave_the_defaults_to_the_library():
    assert parsed() == {"loading": {}, "options": {}}


def test_flags_become_the_librarys_values(tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "integer"}', encoding="utf-16")
    words = "--temperature 0 --seed 0 --stop a,b --stop c --logit-bias 7=-1.5 --ignore-eos --max-images 2"
    assert parsed(
        *words.split(), "--json-schema", str(schema), "--tools", "[{}]", "--max-memory", "2GiB"
    ) == {
        "loading": {"max_memory": "2GiB", "limits": fastlook.Limits(max_images=2)},
        "options": {
            "temperature": 0,
            "seed": 0,
            "stop": ["a,b", "c"],
            "logit_bias": {7: -1.5},
            "ignore_eos": True,
            "json_schema": {"type": "integer"},
            "tools": [{}],
        },
    }


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--logit-bias", "7", "--logit-bias: '7' is not a token id and a number"),
        ("--json-schema", "absent.json", "--json-schema: cannot read absent.json"),
        ("--json-schema", "{type", "--json-schema: the value is not valid JSON"),
        ("--max-images", "0", "max_images must be"),
    ],
)
def test_a_bad_value_is_one_line(flag, value, cause):
    result = run("ask", "Hi", flag, value)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert result.err.startswith(f"error: {cause}")


def test_help_imports_nothing_heavy():
    process = start(
        "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    out, err = process.communicate()
    imported = {line.rpartition("|")[2].strip() for line in err.decode().splitlines()}
    assert b"batch" in out and "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "PIL", "fastapi", "ray"}


def test_json_keeps_control_characters_but_never_prints_them(capsys):
    from fastlook._cli.terminal import print_json

    print_json("é\x1b[2J\x9b\udce9")
    out = capsys.readouterr().out
    assert out == '"é\\u001b[2J\\u009b\\udce9"\n' and json.loads(out) == "é\x1b[2J\x9b\udce9"
