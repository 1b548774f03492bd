"""`fastlook ask`: one question, one streamed answer."""

import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict
from itertools import chain, islice
from typing import Annotated, Any

import typer

import fastlook
from fastlook._cli.flags import with_generate_flags, with_load_flags
from fastlook._cli.progress import waiting
from fastlook._cli.terminal import as_text, print_json, print_piece
from fastlook._engine.options import Options
from fastlook._errors import FastlookWarning, InputError

_USAGE = 'The question comes first, in quotes: fastlook ask "What is this?" photo.jpg'


@with_load_flags
@with_generate_flags
def ask(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The question.")],
    images: Annotated[
        list[str] | None,
        typer.Argument(metavar="IMAGE", help="Paths or URLs of pictures and clips.", show_default=False),
    ] = None,
    *,
    video: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A clip whatever its name, such as a GIF. May be repeated."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the answer's fields as JSON.")] = False,
    loading: dict[str, Any],
    options: Options,
) -> None:
    """Ask a question about some images or clips, or none."""
    from fastlook._media.video.reader import names_a_clip, open_clip

    stills, limits = [each for each in images or [] if not names_a_clip(each)], loading.get("limits")
    # Read first: a mistyped path should not cost a download and a load.
    try:
        pictures = [fastlook.read_image(image, limits=limits) for image in stills]
        if clips := [*filter(names_a_clip, images or []), *(video or [])]:
            options["videos"] = [open_clip(clip, limits) for clip in clips]
    except InputError as error:
        if _names_a_file(prompt) or any(map(_is_a_word, images or [])):
            raise InputError(f"{error} {_USAGE}", error.param) from None
        raise
    if _names_a_file(prompt):
        message = f"The model gets {prompt!r} as its question, and does not see that file. {_USAGE}"
        warnings.warn(message, FastlookWarning, stacklevel=1)
    with fastlook.load(**loading) as model:
        if not as_json and "labels" not in options:
            with model.stream(prompt, pictures, **options) as stream:
                print_reply(stream, options)
            return
        with waiting("Answering"):
            answer = model.generate(prompt, pictures, **options)
    if as_json:
        print_json(asdict(answer))
    else:
        for label, share in (answer.labels or {}).items():
            print_piece(f"{share:.4f}\t{label}\n")


def print_reply(
    stream: "fastlook.Stream", options: Options, keep: Callable[["fastlook.Piece"], None] | None = None
) -> None:
    """Thoughts go to stderr, so that a pipe gets only the answer."""
    # Some models begin with a space. In a continuation or a format, it is part of what was asked for.
    has_begun = any(map(options.get, ("raw", "regex", "choices")))
    is_thinking = False
    try:
        with waiting("Reading the prompt"):
            first = list(islice(stream, 1))
        for piece in chain(first, stream):
            if keep:
                keep(piece)
            if piece.is_reasoning:
                print(as_text(piece), end="", file=sys.stderr, flush=True)
            else:
                if is_thinking:
                    print("\n", file=sys.stderr, flush=True)
                text = piece if has_begun else piece.lstrip(" ")
                has_begun = has_begun or bool(text)
                print_piece(text)
            is_thinking = piece.is_reasoning
    finally:
        if is_thinking:
            print(file=sys.stderr, flush=True)
        print_piece("\n")
    if is_thinking and stream.answer and stream.answer.finish_reason == "length":
        message = (
            "The model was still thinking at its last token. Set --max-thinking-tokens below --max-tokens."
        )
        warnings.warn(message, FastlookWarning, stacklevel=1)


def _names_a_file(argument: str) -> bool:
    return os.path.isfile(argument)  # noqa: PTH113 (never raises, however long the question)


def _is_a_word(argument: str) -> bool:
    """As the second word of a question with no quotes is."""
    return argument.rstrip("?.!,").isalpha() and not os.path.exists(argument)  # noqa: PTH110
