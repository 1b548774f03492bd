"""`fastlook ocr`: documents to Markdown."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fastlook._cli.batch import SOME_FAILED, Ray, RetryErrors, RetryUnfinished, Workers, showing_progress
from fastlook._cli.flags import with_generate_flags, with_load_flags
from fastlook._cli.terminal import print_note
from fastlook._engine.options import Options

DEFAULT_OCR_MODEL = "ibm-granite/granite-docling-258M"


@with_load_flags
@with_generate_flags
def ocr(
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="PDFs, TIFFs, photos, folders or quoted globs.")
    ],
    *,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to, or to resume.")
    ],
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A hub name or a checkpoint folder.")
    ] = DEFAULT_OCR_MODEL,
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Default: the model's published prompt, or a plain one."),
    ] = None,
    retry_errors: RetryErrors = False,
    retry_unfinished: RetryUnfinished = False,
    ray: Ray = None,
    workers: Workers = None,
    loading: dict[str, Any],
    options: Options,
) -> None:
    """Turn documents into Markdown, one file for each. Run it again to resume."""
    from fastlook._batch.job import Job
    from fastlook._batch.ocr import run_ocr
    from fastlook._batch.recipes import recipe_for

    job = Job(
        output=output,
        prompt=prompt,
        loading=loading | {"model": model},
        options=options,
        retry_errors=retry_errors,
        retry_unfinished=retry_unfinished,
        ray=ray,
        workers=workers,
    )
    with showing_progress("pages") as show:
        tally = run_ocr(inputs, job, recipe_for(model), show)
    failed = tally.failed + tally.unfinished + tally.failed_files
    earlier = f" ({tally.resumed} from an earlier run)" if tally.resumed else ""
    print_note(f"{output}: {tally.total - failed} of {tally.total} pages read{earlier}.")
    if tally.failed:
        first = f" The first: {tally.first_error}" if tally.first_error else ""
        print_note(f"Pages with errors: {tally.failed}. --retry-errors runs them again.{first}")
    if tally.unfinished:
        print_note(
            f"Pages that looped or were cut off: {tally.unfinished}. "
            "--retry-unfinished runs them again, with the sampling flags that you give it."
        )
    if failed:
        print_note('In the Markdown, each is marked "Page N failed."')
        sys.exit(SOME_FAILED)
