"""Runs tasks through one model."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn

from PIL import Image

from fastlook._batch.lines import CUT_JSON, Cell, Outcome, Part, Task, parse_json
from fastlook._batch.pages import PageProcesses, PageReader
from fastlook._batch.parquet import CellReader
from fastlook._engine.answer import Answer
from fastlook._engine.options import Options
from fastlook._errors import FastlookError, GenerationError, InputError
from fastlook._media.video.reader import names_a_clip

if TYPE_CHECKING:
    from fastlook._engine.model import Model

_BACKLOG = 1024  # answers that may wait for a long one before them. A kill loses these
_CUT_BY = {"length": "--max-tokens or the context", "repetition": "--stop-on-repeat", "stop": "a --stop text"}
# From an answer and its retries so far to the changed options of another try, if there is to be one.
Retry = Callable[[Answer, int], Options | None]


@dataclass(frozen=True)
class Question:
    prompt: str | None  # for the tasks that have none of their own; if empty, the picture goes alone
    options: Options
    retry: Retry | None = None
    needs_video: bool = False


class Answerer:
    def __init__(self, model: "Model", question: Question) -> None:
        _check_settings(model, question.prompt, question.options)
        if question.needs_video and not model.supports_video:
            raise InputError(
                f"{model.name} was not trained on video. Drop --videos, or change --model.", "videos"
            )
        self._model, self._question = model, question
        model._runner.keeps_prefixes = False  # no picture comes twice, and memory must not grow with the job
        model._backlog = _BACKLOG
        self._pages: PageReader | PageProcesses = PageReader(model.limits)
        if model.device.type != "cpu":  # there the model is far slower than drawing, and needs the cores
            self._pages = PageProcesses(model.limits, min(4, os.cpu_count() or 1))

    def __call__(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        """Lazy and in order, except that a task which is retried goes to the back of those under way."""
        question, cells = self._question, CellReader()
        fresh = ((task, 0, Options()) for task in tasks)
        begun, again = deque[tuple[Task, int]](), deque[tuple[Task, int, Options]]()

        def requests() -> Iterator[dict[str, Any]]:
            while entry := again.popleft() if again else next(fresh, None):
                task, retried, changes = entry
                begun.append((task, retried))
                yield self._request(task, cells) | changes

        while True:
            for result in self._model.generate_each(requests()):
                if isinstance(result, GenerationError) and not self._model.stats().healthy:
                    raise result  # not this image's fault, and every later one would fail too
                task, retried = begun.popleft()
                if (
                    question.retry
                    and isinstance(result, Answer)
                    and (changes := question.retry(result, retried))
                ):
                    again.append((task, retried + 1, changes))
                else:
                    yield task, _outcome(result, wants_json=question.options.get("json_schema") is not None)
            if not again:
                return

    def _request(self, task: Task, cells: CellReader) -> dict[str, Any]:
        question, prompt = self._question, task.prompt or self._question.prompt
        try:
            if task.error:
                _refuse(task.error)
            parts = task.parts or (Part(task.image, task.source, task.pages),)
            stills = (part for part in parts if not names_a_clip(part.name))
            images = list(chain.from_iterable(self._images(task, part, cells) for part in stills))
            clips = [self._images(task, part, cells)[0] for part in parts if names_a_clip(part.name)]
        except InputError as error:
            prompt, images, clips = "?", [partial(_refuse, str(error))], []
        alone = [{"role": "user", "content": [{"type": "image"}] * len(images)}]
        return {"prompt": prompt or alone, "images": images, "videos": clips or None, **question.options}

    def _images(self, task: Task, part: Part, cells: CellReader) -> list[str | bytes | Callable[[], Any]]:
        """The model reads each on one of its worker threads."""
        source = cells.read(part.source) if isinstance(part.source, Cell) else part.source
        if part.pages == 1:
            return [source]
        pages = range(1, part.pages + 1) if task.is_whole else [task.page]
        return [partial(self._pages.read, source, page) for page in pages]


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
    if result.labels is not None:
        outcome["labels"] = result.labels
    if wants_json:
        try:
            outcome["json"] = _whole_json(result)
        except ValueError:
            cause = _CUT_BY[result.finish_reason]
            return {"error": f"{CUT_JSON} after {len(result.token_ids)} tokens by {cause}."}
    outcome |= {
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": len(result.token_ids),
    }
    if result.logprobs is not None:
        outcome["logprobs"] = [asdict(token) for token in result.logprobs]
    if result.prompt_logprobs is not None:
        outcome["prompt_logprobs"] = [token and asdict(token) for token in result.prompt_logprobs]
    return outcome


def _whole_json(answer: Answer) -> Any:
    value = parse_json(answer.text)
    if answer.finish_reason != "stop" and answer.text[-1].isdigit():
        raise ValueError("the first digits of a number parse too")
    return value
