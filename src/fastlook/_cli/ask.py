"""`fastlook ask`: one question, one streamed answer."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import fastlook
from fastlook._cli.flags import with_generate_flags, with_load_flags
from fastlook._cli.terminal import print_json, print_piece
from fastlook._engine.options import Options


@with_load_flags
@with_generate_flags
def ask(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The question.")],
    images: Annotated[
        list[str] | None, typer.Argument(metavar="IMAGE", help="Paths or URLs.", show_default=False)
    ] = None,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the answer's fields as JSON.")] = False,
    loading: dict[str, Any],
    options: Options,
) -> None:
    """Ask a question about some images, or none."""
    # Read first: a mistyped path should not cost a download and a load.
    pictures = [fastlook.read_image(image, limits=loading.get("limits")) for image in images or []]
    with fastlook.load(**loading) as model:
        if as_json:
            print_json(asdict(model.generate(prompt, pictures, **options)))
            return
        with model.stream(prompt, pictures, **options) as stream:
            try:
                for piece in stream:
                    print_piece(piece)
            finally:
                print_piece("\n")
