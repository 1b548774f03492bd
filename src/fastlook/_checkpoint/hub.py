"""The calls to the Hugging Face Hub, and what their errors mean."""

import glob
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastlook._errors import LoadError


def is_name(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def listing(name: str, timeout: float) -> frozenset[str]:
    from huggingface_hub import model_info

    return frozenset(file.rfilename for file in model_info(name, timeout=timeout).siblings or ())


def note_absent(snapshot: Path, files: Iterable[str]) -> None:
    """In the cache's own way, so that no later load asks again."""
    notes = snapshot.parents[1] / ".no_exist" / snapshot.name
    with suppress(OSError):  # a shared cache may be read-only
        for file in files:
            if not (snapshot / file).exists():
                (notes / file).parent.mkdir(parents=True, exist_ok=True)
                (notes / file).touch()


def download(name: str, files: Sequence[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled
    from tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    # The Hub draws its count of files even into a log. A notebook is no terminal, but has bars of its own.
    to_log = sys.stderr is not None and not sys.stderr.isatty() and "ipykernel" not in sys.modules
    if to_log and not are_progress_bars_disabled():
        print(f"Downloading {name}: {', '.join(files)}", file=sys.stderr, flush=True)
    patterns, bar = [glob.escape(file) for file in files], NoBar if to_log else None
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=bar))


@contextmanager
def explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except LoadError:
        raise
    except errors.GatedRepoError as error:
        raise LoadError(
            f"{name} is gated. Accept its terms on its Hugging Face page, then {log_in}."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise LoadError(
            f"{name} is not a folder or in the cache, and HF_HUB_OFFLINE is set. Unset it to download."
        ) from error
    except Exception as error:  # the Hub's HTTP library, and so its errors, differ between versions
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise LoadError(
                f"{name!r} is neither a folder nor a model that you can read on the Hugging Face Hub. "
                f"Check the spelling; if the model is private or gated, {log_in}."
            ) from error
        cause = " ".join(str(error).split()) or type(error).__name__
        raise LoadError(
            f"{name} could not be downloaded ({cause}). "
            "Check the connection and the free disk space, or pass a folder that holds the model."
        ) from error
