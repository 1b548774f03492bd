"""The `fastlook` command. Its modules import torch only once a command runs, so help is instant."""

import io
import sys
import warnings
from collections.abc import Sequence

from fastlook import _process
from fastlook._cli.terminal import print_error, show_warning
from fastlook._errors import FastlookError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit with its status. An error that the user can mend is one line."""
    from fastlook._cli.app import app

    if arguments is None:  # otherwise another program is calling
        _process.claim()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            app(arguments, prog_name="fastlook")
        except (FastlookError, OSError) as error:
            print_error(error)
            sys.exit(1)
