"""Spreads tasks over engines with Ray Data. Only the process that was started by hand writes files."""

import os
import pickle
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import fastlook
from fastlook._batch.inference import Answerer, Question
from fastlook._batch.lines import Outcome, Task
from fastlook._batch.ray_cluster import Share, connected, share_out
from fastlook._batch.settings import CHECKPOINT_OPTIONS
from fastlook._checkpoint.quick_import import import_transformers
from fastlook._errors import FastlookError, FastlookWarning, GenerationError

_LARGEST_CHUNK = {"gpu": 256, "cpu": 16}  # a kill loses the chunks that are under way
_CHUNKS_AT_ONCE = 2  # so that an engine has the next chunk while the last answers of one trail off


@contextmanager
def on_ray(
    address: str,
    workers: int | None,
    count: int,
    question: Question,
    loading: dict[str, Any],
) -> Iterator[Callable[[Iterable[Task]], Iterator[tuple[Task, Outcome]]]]:
    with connected(address, workers):
        import ray

        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        share = share_out(machines, workers, loading.get("device"))
        free = ray.available_resources()
        if free.get("GPU", 0) < share.gpus_each or free.get("CPU", 0) < share.cpus_each:
            warnings.warn(
                "The Ray cluster is busy, so this job waits for room.", FastlookWarning, stacklevel=1
            )
        loading = loading | {
            name: os.path.realpath(loading[name])  # workers have another working directory
            for name in CHECKPOINT_OPTIONS
            if name in loading and os.path.lexists(loading[name])
        }
        yield lambda tasks: _spread(tasks, count, share, (question, loading))


def _spread(
    tasks: Iterable[Task], count: int, share: Share, arguments: tuple[Any, ...]
) -> Iterator[tuple[Task, Outcome]]:
    import ray

    size = max(1, min(count // (4 * share.workers), _LARGEST_CHUNK["gpu" if share.gpus_each else "cpu"]))
    remaining = iter(tasks)
    # Packed, because a manifest's columns need not fit a table's types, nor its file names UTF-8.
    chunks = [{"tasks": _pack(chunk)} for chunk in iter(lambda: list(islice(remaining, size)), [])]
    pool = ray.data.ActorPoolStrategy(
        size=min(share.workers, len(chunks)),
        max_concurrent_calls_per_actor=_CHUNKS_AT_ONCE,
        enable_true_multi_threading=True,
    )
    replies = ray.data.from_items(chunks, override_num_blocks=len(chunks)).map(
        Worker,
        fn_constructor_args=arguments,
        compute=pool,
        num_gpus=share.gpus_each,
        num_cpus=share.cpus_each,
    )
    try:
        for batch in replies.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
            for reply in batch["reply"].to_pylist():
                answers, notes, failure = _unpack(reply)
                for note in notes:
                    warnings.warn(note, FastlookWarning, stacklevel=1)
                yield from answers
                if failure:
                    raise failure
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise GenerationError(f"A Ray worker failed ({cause}). Run the command again to resume.") from error


class Worker:
    """One engine. Its errors and warnings go back as data, to be shown as they are without Ray."""

    def __init__(self, question: Question, loading: dict[str, Any]) -> None:
        self._answer: Answerer | None = None
        self._failure: FastlookError | None = None
        self._notes: list[str] = []
        self._notes_lock = threading.Lock()
        warnings.showwarning = self._keep_warning
        import_transformers()  # an actor has its process to itself
        try:
            self._answer = Answerer(fastlook.load(**loading), question)
        except FastlookError as error:
            self._failure = error

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        answers: list[tuple[Task, Outcome]] = []
        try:
            if self._answer and not self._failure:
                answers.extend(self._answer(_unpack(row["tasks"])))
        except FastlookError as error:
            self._failure = error
        with self._notes_lock:
            notes, self._notes = self._notes, []
        return {"reply": _pack((answers, notes, self._failure))}

    def _keep_warning(self, message: Warning | str, *_where: object, **_more: object) -> None:
        if isinstance(message, FastlookWarning):
            with self._notes_lock:
                self._notes.append(str(message))


def _pack(value: Any) -> bytes:
    return zlib.compress(pickle.dumps(value)) + b"."  # NumPy, which Ray uses, drops trailing zero bytes


def _unpack(packed: bytes) -> Any:
    return pickle.loads(zlib.decompress(packed[:-1]))
