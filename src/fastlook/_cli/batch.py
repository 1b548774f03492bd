"""`fastlook batch`: one question about many images."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from fastlook._cli.flags import with_generate_flags, with_load_flags
from fastlook._cli.terminal import print_note
from fastlook._engine.options import Options
from fastlook._errors import InputError

if TYPE_CHECKING:
    from fastlook._batch.job import Tally

_SOME_FAILED = 3
_ADDRESS = re.compile(r"auto|local|\w+://.+|[^/\\]+:\d+")


class BatchCommand(TyperCommand):
    """Lets `--ray` go without its value, which Typer has no way to declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = [
            "--ray=local" if word == "--ray" and not _ADDRESS.fullmatch(following) else word
            for word, following in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, filled)


@with_load_flags
@with_generate_flags
def batch(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT", help="A folder, a quoted glob, or a JSONL or CSV manifest."),
    ],
    *,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The JSONL file to write, or to resume.")
    ],
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What to ask, unless a manifest's row has a prompt.")
    ] = None,
    retry_errors: Annotated[
        bool, typer.Option("--retry-errors", help="Run the failed inputs again.")
    ] = False,
    captions: Annotated[
        bool, typer.Option("--captions", help="Also write a .txt beside each image.")
    ] = False,
    overwrite_captions: Annotated[
        bool, typer.Option("--overwrite-captions", help="Like --captions, and replace those that exist.")
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(metavar="[ADDRESS]", help="Spread the job over a Ray cluster, or start a local one."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Engines under --ray. Default: one for each GPU.")
    ] = None,
    loading: dict[str, Any],
    options: Options,
) -> None:
    """Ask about every image in a folder or a list. Run it again to resume."""
    from fastlook._batch.job import Job, run_job
    from fastlook._cli.progress import BatchProgress

    if len(inputs) > 1:
        raise InputError(
            f"There is one INPUT, not {len(inputs)}. Put a glob in quotes, as in 'photos/*.jpg'."
        )
    if workers and ray is None:
        raise InputError("--workers needs --ray. One engine already runs many images at once.", "workers")
    job = Job(
        input=inputs[0],
        output=output,
        prompt=prompt,
        loading=loading,
        options=options,
        retry_errors=retry_errors,
        captions=captions,
        overwrite_captions=overwrite_captions,
        ray=ray,
        workers=workers,
    )
    try:
        with BatchProgress() as progress:
            tally = run_job(job, progress.show)
    except KeyboardInterrupt:
        print_note("Stopped. Run the same command again to resume.")
        raise
    _summarize(tally, output)
    if tally.failed or tally.failed_captions:
        sys.exit(_SOME_FAILED)


def _summarize(tally: "Tally", output: Path) -> None:
    earlier = f" ({tally.resumed} from an earlier run)" if tally.resumed else ""
    print_note(f"{output}: {tally.total - tally.failed} answered, {tally.failed} failed{earlier}.")
    if tally.strays:
        print_note(f"Lines kept for images that are not in this input: {tally.strays}.")
    if tally.failed:
        first = f" The first: {tally.first_error}" if tally.first_error else ""
        print_note(f'Failures have an "error" in their line, and --retry-errors runs them again.{first}')
    if tally.failed_captions:
        print_note(f"Captions that could not be written: {tally.failed_captions}. Run again to write them.")
