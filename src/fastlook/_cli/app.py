"""The list of commands."""

from typing import Annotated

import typer

from fastlook import __version__
from fastlook._cli.ask import ask
from fastlook._cli.batch import BatchCommand, batch
from fastlook._cli.bench import bench
from fastlook._cli.chat import chat
from fastlook._cli.evaluate import evaluate
from fastlook._cli.export import export
from fastlook._cli.ocr import ocr
from fastlook._cli.quantize import quantize
from fastlook._cli.serve import serve
from fastlook._cli.speak import speak

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # plain help prints at once, and brackets in it stay brackets
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fastlook {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run a vision-language model with the lowest latency."""


app.command()(ask)
app.command()(chat)
app.command(cls=BatchCommand)(batch)
app.command(cls=BatchCommand)(ocr)
app.command()(export)
app.command(context_settings={"auto_envvar_prefix": "FASTLOOK"})(serve)
app.command()(speak)
app.command()(quantize)
app.command("eval")(evaluate)
app.command()(bench)
