"""A batch job from start to end: list the inputs, take stock of earlier results, and answer the rest."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fastlook
from fastlook._batch.captions import Captions
from fastlook._batch.inference import Answerer
from fastlook._batch.inputs import find_tasks
from fastlook._batch.ledger import Ledger, open_ledger
from fastlook._batch.lines import Line, Outcome, Task, make_line
from fastlook._batch.results import ResultsFile
from fastlook._batch.settings import describe_settings, first_difference
from fastlook._engine.options import Options
from fastlook._errors import FastlookWarning, InputError

Answering = Callable[[Iterable[Task]], Iterator[tuple[Task, Outcome]]]


@dataclass(frozen=True, kw_only=True)
class Job:
    input: str
    output: Path
    prompt: str | None = None
    loading: dict[str, Any] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    retry_errors: bool = False
    captions: bool = False
    overwrite_captions: bool = False
    ray: str | None = None  # an address, or "local"
    workers: int | None = None


@dataclass
class Tally:
    total: int
    done: int  # tasks that have a line, from this run or an earlier one
    failed: int
    resumed: int  # done before this run
    strays: int  # lines for images that are not in this input
    failed_captions: int = 0
    first_error: str | None = None  # of this run


def run_job(job: Job, report: Callable[[Tally], None] = lambda _: None) -> Tally:
    """`report` is called once the model is ready, and after each line. No model is loaded if none is due."""
    settings = describe_settings(job.prompt, job.loading, job.options)
    with ResultsFile(job.output) as results, open_ledger(_tasks(job), results.folder) as ledger:
        tally, retried = _take_stock(job, settings, results, ledger)
        captions = None
        if job.captions or job.overwrite_captions:
            captions = Captions(ledger, job.output, overwrite=job.overwrite_captions)
            for task, offset in ledger.answered():  # a kill may have come between a line and its caption
                captions.write(task, results.read_at(offset)["text"])
        if tally.done == tally.total:
            results.start_writing(without=retried)
        else:
            with _answerer(job, tally.total - tally.done) as answer:
                report(tally)
                for task, outcome in answer(ledger.waiting()):
                    if tally.done == tally.resumed:  # only now is it sure that the model works
                        results.start_writing(without=retried)
                    results.append(make_line(task, outcome, settings, results.folder))
                    tally.done += 1
                    if "error" in outcome:
                        tally.failed += 1
                        tally.first_error = tally.first_error or outcome["error"]
                    elif captions:
                        captions.write(task, outcome["text"])
                    report(tally)
        tally.failed_captions = captions.failed if captions else 0
        return tally


def _tasks(job: Job) -> Iterator[Task]:
    task = None
    for task in find_tasks(job.input, job.loading.get("limits")):
        if not (task.prompt or job.prompt or task.error):
            where = f"Line {task.row} of {job.input} has no prompt. " if task.row else ""
            raise InputError(f"{where}Say what to ask with --prompt TEXT.", "prompt")
        yield task
    if task is None:
        raise InputError(f"There are no images in {job.input}.")


def _take_stock(
    job: Job, settings: dict[str, Any], results: ResultsFile, ledger: Ledger
) -> tuple[Tally, Callable[[Line], bool] | None]:
    """Also gives the test for the lines to remove, if there are any."""
    any_retried = False

    def is_retried(line: Line) -> bool:
        return job.retry_errors and "error" in line and not ledger.is_of_another_input(line)

    def lines_to_keep() -> Iterator[tuple[int, Line]]:
        nonlocal any_retried
        for offset, line in results.read():
            if is_retried(line):
                any_retried = True
            elif difference := first_difference(line["fastlook"]["settings"], settings):
                raise _mixing(results, difference)
            else:
                yield offset, line

    strays = ledger.tick_off(lines_to_keep())
    if task := ledger.task_with_changed_prompt():
        raise _mixing(results, f"the prompt for {task.image} has changed")
    if ledger.known_by_name:
        warnings.warn(
            f"Lines whose image is no longer where it was: {ledger.known_by_name}. They are kept for the "
            "inputs of the same names. If those are other pictures, choose another --output.",
            FastlookWarning,
            stacklevel=2,
        )
    tally = Tally(ledger.total, ledger.done, ledger.failed, ledger.done, strays)
    return tally, is_retried if any_retried else None


def _mixing(results: ResultsFile, difference: str) -> InputError:
    return InputError(
        f"{results.name} holds the results of another job: {difference}. "
        "Go back to its settings, or choose another --output.",
        "output",
    )


def _answerer(job: Job, count: int) -> AbstractContextManager[Answering]:
    if job.ray is None:
        return _in_this_process(job)
    from fastlook._batch.ray_workers import on_ray

    return on_ray(job.ray, job.workers, count, job.prompt, job.loading, job.options)


@contextmanager
def _in_this_process(job: Job) -> Iterator[Answering]:
    with fastlook.load(**job.loading) as model:
        yield Answerer(model, job.prompt, job.options)
