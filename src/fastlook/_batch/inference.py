"""Runs tasks through one model."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

from PIL import Image

from fastlook._batch.lines import Outcome, Task, parse_json
from fastlook._engine.answer import Answer
from fastlook._engine.options import Options
from fastlook._errors import FastlookError, GenerationError, InputError
from fastlook._limits import Limits
from fastlook._media.document import Document
from fastlook._media.reader import ImageSource, open_document

if TYPE_CHECKING:
    from fastlook._engine.model import Model


class Answerer:
    """`prompt` serves the tasks that have none of their own."""

    def __init__(self, model: "Model", prompt: str | None, options: Options) -> None:
        _check_settings(model, prompt, options)
        self._model, self._prompt, self._options = model, prompt, options
        # A file's pages come together. On Ray they span several calls, of which two run at once.
        self._file = lru_cache(maxsize=2)(partial(_PagedFile, limits=model.limits))

    def __call__(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        """Lazy and in order."""
        begun: deque[Task] = deque()
    model._runner.keeps_prefixes = False  # no picture comes twice, and memory must not grow with the job

        def requests() -> Iterator[dict[str, Any]]:
            for task in tasks:
                begun.append(task)
                prompt = task.prompt or self._prompt or "?"
                yield {"prompt": prompt, "images": [self._image_of(task)], **self._options}

        for result in self._model.generate_each(requests()):
            if isinstance(result, GenerationError) and not self._model.stats().healthy:
                raise result  # not this image's fault, and every later one would fail too
            yield begun.popleft(), _outcome(result, wants_json=self._options.get("json_schema") is not None)

    def _image_of(self, task: Task) -> ImageSource | Callable[[], ImageSource]:
        """The model reads either on one of its worker threads."""
        if task.error:
            return partial(_refuse, task.error)
        return partial(self._file(task.source).read, task.page) if task.pages > 1 else task.source


class _PagedFile:
    """Opened by the first thread that wants a page."""

    def __init__(self, source: str, limits: Limits) -> None:
        self._source, self._limits = source, limits
        self._lock = threading.Lock()
        self._document: Document | None = None

    def read(self, page: int) -> Image.Image:
        with self._lock:
            self._document = self._document or open_document(self._source, self._limits)
        return self._document.read(page)


def _check_settings(model: "Model", prompt: str | None, options: Options) -> None:
    """A fault in what every task shares stops the job, rather than filling the results with one error."""
    if not model.supports_images:
        raise InputError(f"{model.name} reads only text. Choose a vision model with --model.", "model")
    probe = options if prompt else options | {"raw": False}
    model.stream(prompt or "?", [Image.new("RGB", (32, 32))], **probe).close()


def _refuse(error: str) -> NoReturn:
    raise InputError(error, "images")


def _outcome(result: Answer | FastlookError, wants_json: bool) -> Outcome:
    if isinstance(result, FastlookError):
        return {"error": str(result)}
    outcome: Outcome = {"text": result.text}
    if result.reasoning is not None:
        outcome["reasoning"] = result.reasoning
    if wants_json:
        try:
            outcome["json"] = _whole_json(result)
        except ValueError:
            cause = "--max-tokens or the context" if result.finish_reason == "length" else "a --stop text"
            return {"error": f"The JSON was cut off after {len(result.token_ids)} tokens by {cause}."}
    outcome |= {
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": len(result.token_ids),
    }
    if result.logprobs is not None:
        outcome["logprobs"] = [asdict(token) for token in result.logprobs]
    return outcome


def _whole_json(answer: Answer) -> Any:
    value = parse_json(answer.text)
    if answer.finish_reason == "length" and answer.text[-1].isdigit():
        raise ValueError("the first digits of a number parse too")
    return value
