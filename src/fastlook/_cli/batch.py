"""`fastlook batch`: one question about many images."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

SOME_FAILED = 3
_ADDRESS = re.compile(r"auto|local|\w+://.+|[^/\\]+:\d+")


class BatchCommand(TyperCommand):
    """Lets `--ray` go without its value, which Typer has no way to declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = [
            "--ray=local" if word == "--ray" and not _ADDRESS.fullmatch(following) else word
            for word, following in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, filled)


RetryErrors = Annotated[bool, typer.Option("--retry-errors", help="Run the failed inputs again.")]
RetryUnfinished = Annotated[
    bool,
    typer.Option(
        "--retry-unfinished", help="Run cut-off and looping answers again. Sampling flags may change."
    ),
]
Ray = Annotated[
    str | None,
    typer.Option(metavar="[ADDRESS]", help="Spread the job over a Ray cluster, or start a local one."),
]
Workers = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Engines under --ray. Default: one for each GPU.")
]


@contextmanager
def showing_progress(unit: str) -> Iterator[Callable[["Tally"], None]]:
    from fastlook._cli.progress import BatchProgress

    try:
        with BatchProgress(unit) as progress:
            yield progress.show
    except KeyboardInterrupt:
        print_note("Stopped. Run the same command again to resume.")
        raise


@with_load_flags
@with_generate_flags
def batch(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT", help="A folder, a quoted glob, or a JSONL, CSV or Parquet manifest."),
    ],
    *,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The JSONL file to write, or to resume.")
    ],
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What to ask, unless a manifest's row has a prompt.")
    ] = None,
    per_document: Annotated[
        bool, typer.Option("--per-document", help="Ask once about all of a file's pages.")
    ] = False,
    videos: Annotated[bool, typer.Option("--videos", help="Also take the clips in a folder.")] = False,
    retry_errors: RetryErrors = False,
    retry_unfinished: RetryUnfinished = False,
    captions: Annotated[
        bool, typer.Option("--captions", help="Also write a .txt beside each image.")
    ] = False,
    overwrite_captions: Annotated[
        bool, typer.Option("--overwrite-captions", help="Like --captions, and replace those that exist.")
    ] = False,
    ray: Ray = None,
    workers: Workers = None,
    loading: dict[str, Any],
    options: Options,
) -> None:
    """Ask about every image in a folder or a list. Run it again to resume."""
    from fastlook._batch.job import Job, run_job

    if len(inputs) > 1:
        raise InputError(
            f"There is one INPUT, not {len(inputs)}. Put a glob in quotes, as in 'photos/*.jpg'."
        )
    if output.suffix.lower() in (".parquet", ".csv"):
        print_note(
            f"warning: {output} will hold JSON Lines, whatever its name says. "
            f"For a table, follow with: fastlook export {output} table{output.suffix}"
        )
    job = Job(
        input=inputs[0],
        output=output,
        prompt=prompt or None,
        loading=loading,
        options=options,
        per_document=per_document,
        videos=videos,
        retry_errors=retry_errors,
        retry_unfinished=retry_unfinished,
        captions=captions,
        overwrite_captions=overwrite_captions,
        ray=ray,
        workers=workers,
    )
    with showing_progress("images") as show:
        tally = run_job(job, show)
    _summarize(tally, output)
    if tally.failed or tally.failed_files:
        sys.exit(SOME_FAILED)


def _summarize(tally: "Tally", output: Path) -> None:
    earlier = f" ({tally.resumed} from an earlier run)" if tally.resumed else ""
    print_note(f"{output}: {tally.total - tally.failed} answered, {tally.failed} failed{earlier}.")
    if tally.unfinished:
        print_note(
            f"Answers cut off: {tally.endings['length']}. Looping: {tally.endings['repetition']}. "
            "--retry-unfinished runs them again, with the sampling flags that you give it."
        )
    if tally.strays:
        print_note(f"Lines kept for images that are not in this input: {tally.strays}.")
    if tally.failed:
        first = f" The first: {tally.first_error}" if tally.first_error else ""
        print_note(f'Failures have an "error" in their line, and --retry-errors runs them again.{first}')
    if tally.failed_files:
        print_note(f"Captions that could not be written: {tally.failed_files}. Run again to write them.")
