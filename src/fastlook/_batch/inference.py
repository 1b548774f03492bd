"""Runs tasks through one model."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from PIL import Image

from fastlook._batch.lines import Outcome, Task, parse_json
from fastlook._engine.answer import Answer
from fastlook._engine.options import Options
from fastlook._errors import FastlookError, GenerationError, InputError
from fastlook._limits import Limits
from fastlook._media.reader import ImageSource, read_image

if TYPE_CHECKING:
    from fastlook._engine.model import Model


def check_settings(model: "Model", prompt: str | None, options: Options) -> None:
    """A fault in what every task shares stops the job, rather than filling the results with one error."""
    if not model.supports_images:
        raise InputError(f"{model.name} reads only text. Choose a vision model with --model.", "model")
    probe = options if prompt else options | {"raw": False}
    model.stream(prompt or "?", [Image.new("RGB", (32, 32))], **probe).close()


def answer_tasks(
    model: "Model", tasks: Iterable[Task], prompt: str | None, options: Options
) -> Iterator[tuple[Task, Outcome]]:
    """Lazy and in order. `prompt` serves the tasks that have none of their own."""
    begun: deque[Task] = deque()

    def requests() -> Iterator[dict[str, Any]]:
        for task in tasks:
            begun.append(task)
            image = partial(_image_of, task, model.limits)  # called on one of the model's worker threads
            yield {"prompt": task.prompt or prompt or "?", "images": [image], **options}

    for result in model.generate_each(requests()):
        if isinstance(result, GenerationError) and not model.stats().healthy:
            raise result  # not this image's fault, and every later one would fail too
        yield begun.popleft(), _outcome(result, wants_json=options.get("json_schema") is not None)


def _image_of(task: Task, limits: Limits) -> ImageSource:
    if task.error:
        raise InputError(task.error, "images")
    return read_image(task.source, page=task.page, limits=limits) if task.pages > 1 else task.source


def _outcome(result: Answer | FastlookError, wants_json: bool) -> Outcome:
    if isinstance(result, FastlookError):
        return {"error": str(result)}
    outcome: Outcome = {"text": result.text}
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
