"""`fastlook export`: a batch's results as a table."""

from pathlib import Path
from typing import Annotated

import typer

from fastlook._cli.terminal import print_note


def export(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="The --output of fastlook batch.")],
    table: Annotated[Path, typer.Argument(metavar="FILE", help="A .parquet or .csv file to write.")],
) -> None:
    """Write a batch's results as a Parquet or CSV table."""
    from fastlook._batch.export import export_results

    print_note(f"{table}: {export_results(results, table)} rows.")
