"""A batch job whose pages become one Markdown file a document."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote_to_bytes

from fastlook._batch.inputs import find_documents
from fastlook._batch.job import Job, Tally, run_job
from fastlook._batch.ledger import Ledger
from fastlook._batch.lines import Line, Task, ending_of, source_of
from fastlook._batch.recipes import EMPTY_TABLE, Recipe
from fastlook._batch.whole_files import replacing
from fastlook._engine.answer import Answer
from fastlook._engine.cycles import without_cycle
from fastlook._engine.options import Options
from fastlook._errors import InputError

RESULTS_NAME = ".fastlook-ocr.jsonl"

_FIRST_LINE = "<!-- fastlook ocr: {} -->"
_RETRIES: tuple[Options, ...] = (
    {"temperature": 0.3, "top_p": 0.95, "repetition_penalty": 1.05, "seed": 1},
    {"temperature": 0.7, "top_p": 0.95, "repetition_penalty": 1.1, "seed": 2},
)
_CAUSES = {
    "repetition": "The model fell into a loop, so the text above is incomplete.",
    "length": "The answer reached --max-tokens or the end of the context, so the text above is incomplete.",
}


@dataclass(frozen=True)
class _Retry:
    table_ends: tuple[int, ...]
    given: Options

    def __call__(self, answer: Answer, retried: int) -> Options | None:
        if retried == len(_RETRIES):
            return None
        # Under the generous default, a page that is cut off is looping too, if not exactly.
        if answer.finish_reason == "repetition" or (
            answer.finish_reason == "length" and "max_tokens" not in self.given
        ):
            return _RETRIES[retried]
        if self.table_ends and EMPTY_TABLE.search(answer.text):
            biases = dict.fromkeys(self.table_ends, -4.0 * (retried + 1))
            return {"logit_bias": {**biases, **(self.given.get("logit_bias") or {})}}
        return None


def run_ocr(
    inputs: list[str], job: Job, recipe: Recipe, report: Callable[[Tally], None] = lambda _: None
) -> Tally:
    """`job.output` is a folder. The job's own prompt and options come before the recipe's."""
    folder, options = job.output, recipe.options | {"stop_on_repeat": True}
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output must be a folder, which {folder} is not.", "output")
    if job.options.keys() & {"top_k", "top_p", "min_p"}:
        options.pop("temperature", None)  # greedy decoding would ignore them
    inputs = [os.path.expanduser(each) for each in inputs]  # noqa: PTH111  (keeps the path as it was spelled)
    root = Path(os.path.commonpath([_top(each) for each in inputs]))
    job = replace(
        job,
        input=", ".join(inputs),
        output=folder / RESULTS_NAME,
        prompt=recipe.prompt if job.prompt is None else job.prompt,
        options=options | job.options,
        retry=_Retry(recipe.table_ends, job.options),
        is_stale=lambda line: (
            _size(folder / _unquoted(line["fastlook"]["source"])) not in (None, line.get("bytes"))
        ),
    )
    return run_job(
        job, report, _pages(inputs, job), lambda ledger: MarkdownFiles(ledger, root, folder, recipe)
    )


class MarkdownFiles:
    """A document is written before its last line of results, so a kill in between only repeats a page."""

    failed = 0

    def __init__(self, ledger: Ledger, root: Path, folder: Path, recipe: Recipe) -> None:
        self._ledger, self._root, self._folder, self._recipe = ledger, root, folder, recipe
        self._pages = defaultdict[str, dict[int, Line]](dict)  # of the documents that still lack some
        for task in ledger.waiting():
            if task.page == 1:
                self._check_replaceable(task)

    def add(self, task: Task, line: Line, is_new: bool) -> None:
        pages = self._pages[task.source]
        pages[task.page] = line
        self.failed += (
            ending_of(line) == "stop" and _cause(line) is not None
        )  # the tally has the other endings
        if len(pages) < task.pages:
            return
        del self._pages[task.source]
        if not is_new and self._path(task).exists():  # the user may have corrected it
            return
        self._check_replaceable(task)
        parts = [_FIRST_LINE.format(line["fastlook"]["source"])]
        for number in sorted(pages):
            parts += [f"<!-- page {number} -->", *self._markdown(pages[number])]
        path = self._path(task)
        with replacing(path, path.with_name(".fastlook-ocr.part")) as file:
            file.write("\n\n".join(filter(None, parts)).encode(errors="replace") + b"\n")

    def _markdown(self, line: Line) -> Iterator[str]:
        text, cause = line.get("text", ""), _cause(line)
        try:
            yield self._recipe.to_markdown(
                without_cycle(text) if ending_of(line) == "repetition" else text
            ).strip()
        except Exception as error:  # a model's tags can be malformed in any way
            self.failed += cause is None
            cause = f"Its tags could not be converted ({error!r:.200}). They are in {RESULTS_NAME}."
        if cause:  # it may quote a file's name
            yield f"> **Page {line['page']} failed.** `{' '.join(cause.replace('`', ' ').split())}`"

    def _path(self, task: Task) -> Path:
        source = Path(os.path.normpath(task.source))
        name = source.name if self._ledger.shares_stem(task) else source.stem
        inside = source.parent.relative_to(self._root) if source != self._root else ""
        return self._folder / inside / f"{name}.md"

    def _check_replaceable(self, task: Task) -> None:
        """Only a file that was written for this document, or for one that is gone."""
        if not (path := self._path(task)).is_file():
            return
        with path.open(errors="replace") as file:
            first, (start, end) = file.readline(2**16).rstrip(), _FIRST_LINE.split("{}")
        if first.startswith(start):
            source = first.removeprefix(start).removesuffix(end)
            if (
                source == source_of(task, self._folder.resolve())
                or _size(self._folder / _unquoted(source)) is None
            ):
                return
        raise InputError(
            f"{path} exists, and was not written for {task.image}. Move it, or choose another --output.",
            "output",
        )


def _cause(line: Line) -> str | None:
    unread = (
        "The model found a table and left it empty." if EMPTY_TABLE.search(line.get("text", "")) else None
    )
    return line.get("error") or _CAUSES.get(ending_of(line), unread)


def _pages(inputs: list[str], job: Job) -> Iterator[Task]:
    for task in find_documents(inputs, job.loading.get("limits")):
        yield replace(task, columns={"bytes": _size(Path(task.source))})


def _top(where: str) -> str:
    """The folder that an input's files are all in."""
    path = Path(os.path.abspath(where))  # noqa: PTH100  (takes out "..", and follows no link)
    if path.exists():
        return str(path if path.is_dir() else path.parent)
    plain = takewhile(lambda part: glob.escape(part) == part, Path(where).parts[:-1])
    return os.path.abspath(Path(*plain))  # noqa: PTH100


def _unquoted(source: str) -> str:
    return os.fsdecode(unquote_to_bytes(source))


def _size(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_size
    return None
