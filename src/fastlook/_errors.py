"""The errors and the warning that fastlook raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class FastlookError(Exception):
    """Base of every error that fastlook raises on purpose."""


class InputError(FastlookError, ValueError):
    """An image, prompt or setting cannot be used. `param` names the argument, when one is at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class LimitError(InputError):
    """An input is larger than `Limits` allows."""


class ContextLengthError(InputError):
    """A prompt is longer than the model's context."""


class LoadError(FastlookError):
    """A model cannot be found, is not supported, is damaged or does not fit."""


class GenerationError(FastlookError):
    """A valid request failed while it ran: out of memory, non-finite logits or a closed model."""


class FastlookWarning(UserWarning):
    """fastlook changed an input or took a slower path, and went on."""


@contextmanager
def writing(name: object, then: str = "") -> Iterator[None]:
    """Names the file, which the error of a full disk does not. `then` follows the remedy."""
    try:
        yield
    except OSError as error:
        remedy = "Free some space or choose another place"
        raise FastlookError(f"Cannot write {name}: {error.strerror or error}. {remedy}{then}.") from error
