"""A batch job from start to end: list the inputs, take stock of earlier results, and answer the rest."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import fastlook
from fastlook._batch.captions import Captions
from fastlook._batch.inference import Answerer, Question, Retry
from fastlook._batch.inputs import find_tasks
from fastlook._batch.ledger import Ledger, open_ledger
from fastlook._batch.lines import Line, Outcome, Task, ending_of, is_unfinished, make_line
from fastlook._batch.results import ResultsFile
from fastlook._batch.settings import describe_settings, first_difference, without_sampling
from fastlook._engine.options import Options
from fastlook._errors import FastlookWarning, InputError

if TYPE_CHECKING:
    from fastlook._engine.model import Model

Answering = Callable[[Iterable[Task]], Iterator[tuple[Task, Outcome]]]


@dataclass(frozen=True, kw_only=True)
class Job:
    input: str = ""
    output: Path
    prompt: str | None = None
    loading: dict[str, Any] = field(default_factory=dict)
    model: "Model | None" = None  # one that is loaded already
    options: Options = field(default_factory=Options)
    per_document: bool = False
    videos: bool = False  # whether the clips in a folder count
    retry: Retry | None = None
    retry_errors: bool = False
    retry_unfinished: bool = False
    is_stale: Callable[[Line], bool] = lambda _: False  # such a line is answered again
    captions: bool = False
    overwrite_captions: bool = False
    ray: str | None = None  # an address, or "local"
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.workers and self.ray is None:
            raise InputError("--workers needs --ray. One engine already runs many images at once.", "workers")


class Files(Protocol):
    """What a job writes beside its results."""

    failed: int

    def add(self, task: Task, line: Line, is_new: bool) -> None:
        """Gets the lines of earlier runs too, and each new one just before it is saved."""


@dataclass
class Tally:
    total: int
    endings: Counter[str]  # of the tasks that have a line, from this run or an earlier one
    resumed: int  # done before this run
    strays: int  # lines for images that are not in this input
    failed_files: int = 0
    first_error: str | None = None  # of this run

    @property
    def done(self) -> int:
        return self.endings.total()

    @property
    def failed(self) -> int:
        return self.endings["error"]

    @property
    def unfinished(self) -> int:
        return self.endings["length"] + self.endings["repetition"]


def run_job(
    job: Job,
    report: Callable[[Tally], None] = lambda _: None,
    tasks: Iterable[Task] | None = None,
    open_files: Callable[[Ledger], Files] | None = None,
) -> Tally:
    """`report` is called once the model is ready, and after each line. No model is loaded if none is due."""
    asked = {**job.options, "per_document": job.per_document or None}
    settings = describe_settings(job.prompt, job.loading, asked)
    tasks = tasks or find_tasks(job.input, job.loading.get("limits"), job.per_document, job.videos)
    with ResultsFile(job.output) as results, open_ledger(_checked(tasks, job), results.folder) as ledger:
        stock = _Stock(job, settings, results, ledger)
        tally, files = stock.tally, open_files(ledger) if open_files else None
        if files:
            for task, offset in ledger.done():
                files.add(task, results.read_at(offset), is_new=False)
        captions = None
        if job.captions or job.overwrite_captions:
            captions = Captions(ledger, job.output, overwrite=job.overwrite_captions)
            for task, offset in ledger.done():  # a kill may have come between a line and its caption
                captions.write(task, results.read_at(offset))
        if tally.done == tally.total:
            results.start_writing(without=stock.removed)
        else:
            with _answerer(job, tally.total - tally.done) as answer:
                report(tally)
                for task, outcome in answer(ledger.waiting()):
                    if tally.done == tally.resumed:  # only now is it sure that the model works
                        results.start_writing(without=stock.removed)
                    line = make_line(task, outcome, settings, results.folder, stock.first_settings)
                    if files:
                        files.add(task, line, is_new=True)
                    results.append(line)
                    tally.endings[ending_of(line)] += 1
                    tally.first_error = tally.first_error or outcome.get("error")
                    if captions:
                        captions.write(task, line)
                    report(tally)
        tally.failed_files = sum(each.failed for each in (files, captions) if each)
        return tally


def _checked(tasks: Iterable[Task], job: Job) -> Iterator[Task]:
    task = None
    for task in tasks:
        if job.prompt is None and not (task.prompt or task.error):
            where = f"Line {task.row} of {job.input} has no prompt. " if task.row else ""
            raise InputError(f"{where}Say what to ask with --prompt TEXT.", "prompt")
        yield task
    if task is None:
        raise InputError(f"There are no images in {job.input}.")


class _Stock:
    """Sorts the lines of earlier runs into those that stay and those that are answered again."""

    def __init__(self, job: Job, settings: dict[str, Any], results: ResultsFile, ledger: Ledger) -> None:
        self._job, self._settings, self._results, self._ledger = job, settings, results, ledger
        self.removed: Callable[[Line], bool] | None = None
        self.first_settings: dict[str, Any] | None = None  # the job's own, where this run's differ
        strays = ledger.tick_off(self._lines_to_keep())
        if task := ledger.task_with_changed_prompt():
            changed = "prompt or the list of images" if task.is_embedded or task.is_whole else "prompt"
            raise self._mixing(f"the {changed} for {task.image} has changed")
        if ledger.known_by_name:
            warnings.warn(
                f"Lines whose image is no longer where it was: {ledger.known_by_name}. They are kept for the "
                "inputs of the same names. If those are other pictures, choose another --output.",
                FastlookWarning,
                stacklevel=2,
            )
        endings = ledger.endings()
        self.tally = Tally(ledger.total, endings, endings.total(), strays)

    def _lines_to_keep(self) -> Iterator[tuple[int, Line]]:
        for offset, line in self._results.read():
            is_retried = self._is_retried(line)
            if not (is_retried and "error" in line):  # a setting may have been the error's cause
                self._check_settings(line["fastlook"])
            if is_retried:
                self.removed = self._is_retried
            else:
                yield offset, line

    def _is_retried(self, line: Line) -> bool:
        job, about = self._job, line["fastlook"]
        # What this very command has retried is not tried again, so that it can be resumed too.
        was_retried = "first_settings" in about and about["settings"] == self._settings
        is_due = (
            (job.retry_errors and "error" in line)
            or (job.retry_unfinished and is_unfinished(line) and not was_retried)
            or job.is_stale(line)
        )
        return is_due and not self._ledger.is_of_another_input(line)

    def _check_settings(self, about: dict[str, Any]) -> None:
        first = about.get("first_settings", about["settings"])
        if not (difference := first_difference(first, self._settings)):
            return
        if self._job.retry_unfinished:
            difference = first_difference(without_sampling(first), without_sampling(self._settings))
        if difference and about["settings"] != self._settings:
            raise self._mixing(difference)
        self.first_settings = first

    def _mixing(self, difference: str) -> InputError:
        return InputError(
            f"{self._results.name} holds the results of another job: {difference}. "
            "Go back to its settings, or choose another --output.",
            "output",
        )


def _answerer(job: Job, count: int) -> AbstractContextManager[Answering]:
    question = Question(job.prompt, job.options, job.retry, job.videos)
    if job.ray is None:
        return _in_this_process(job, question)
    from fastlook._batch.ray_workers import on_ray

    return on_ray(job.ray, job.workers, count, question, job.loading)


@contextmanager
def _in_this_process(job: Job, question: Question) -> Iterator[Answering]:
    with nullcontext(job.model) if job.model else fastlook.load(**job.loading) as model:
        yield Answerer(model, question)
