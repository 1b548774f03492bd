"""A rank that `launcher.Children` starts."""

import json
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path


def _end_with_parent(folder: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _main() -> None:
    orders = json.loads(sys.argv[1])
    folder, request = Path(orders["folder"]), orders["request"]
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()

    import torch

    from fastlook._checkpoint.loader import open_checkpoint
    from fastlook._errors import FastlookError
    from fastlook._parallel.launcher import local_group
    from fastlook._parallel.loading import serve_as_follower

    group = local_group(folder, orders["rank"], [torch.device(name) for name in orders["devices"]])
    try:
        serve_as_follower(group, open_checkpoint(**request["places"]), request["options"], loopback=True)
    except FastlookError as error:  # rank 0 shows it
        with suppress(RuntimeError, OSError):
            group.report(error)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _main()
