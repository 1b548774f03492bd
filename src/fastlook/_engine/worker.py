"""The thread that owns an engine. Other threads reach it only through its inbox."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from fastlook._engine.answer import Stats
from fastlook._engine.engine import Client, Engine
from fastlook._engine.failures import explain
from fastlook._errors import GenerationError

T = TypeVar("T")
_CLOSED = "The model is closed. Load it again to use it."
_FORKED = "A model does not survive a fork. Load it in the process that uses it."
# What to do with the engine, and who is told if it has stopped by then.
_Message = tuple[Callable[[Engine], object], Callable[[GenerationError], object]]


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine: Engine | None = engine
        self._last_stats = engine.stats(healthy=False)
        # SimpleQueue.put is safe inside finalizers, from where dropped streams cancel.
        self._inbox: SimpleQueue[_Message | None] = SimpleQueue()
        self._stopped: str | None = None
        self._process = os.getpid()
        self._gate = threading.RLock()  # nothing enters the inbox after its last reading
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(ready,), name="fastlook", daemon=True)
        self._thread.start()
        try:
            ready.result()
        except BaseException:
            self.close()
            raise

    def check_open(self) -> None:
        if os.getpid() != self._process:
            raise GenerationError(_FORKED)
        if self._stopped:
            raise GenerationError(self._stopped)

    def submit(self, *clients: Client) -> None:
        """Those of one request, which all join the queue in the same turn."""
        self._post((lambda engine: list(map(engine.add, clients)), clients[0].send))

    def cancel(self, client: Client) -> None:
        if not client.sequence.finished:
            self._inbox.put((lambda engine: engine.cancel(client), id))

    def call(self, function: Callable[[Engine], T]) -> Future[T]:
        """Runs `function` between two turns."""
        future: Future[Any] = Future()

        def run(engine: Engine) -> None:
            try:
                future.set_result(function(engine))
            except Exception as error:
                future.set_exception(explain(error, engine.runner.ops.device))
            except BaseException as error:  # it stops the engine
                future.set_exception(GenerationError(f"The engine stopped: {error}"))
                raise

        self._post((run, future.set_exception))
        return future

    def stats(self) -> Stats:
        engine = self.engine
        healthy = not self._stopped and os.getpid() == self._process
        return engine.stats(healthy) if engine else self._last_stats

    def close(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, message: _Message) -> None:
        with self._gate:
            self.check_open()
            self._inbox.put(message)

    def _run(self, ready: Future[None]) -> None:
        assert self.engine
        device, reason = self.engine.runner.ops.device, _CLOSED
        with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            try:
                self.engine.warm_up()
                ready.set_result(None)
                self._serve(self.engine)
            except BaseException as error:
                cause = f"{type(error).__name__}: {error}".rstrip(". ")
                reason = f"The engine stopped: {cause}. Load the model again."
                if ready.done():
                    logging.getLogger("fastlook").exception("The engine stopped.")
                else:
                    ready.set_exception(error)
            self._shut_down(self.engine, reason)

    def _serve(self, engine: Engine) -> None:
        while True:
            while engine.idle or not self._inbox.empty():
                if (message := self._inbox.get()) is None:
                    return
                message[0](engine)
                del message  # or an idle model would keep its last request's images
            engine.turn()

    def _shut_down(self, engine: Engine, reason: str) -> None:
        with self._gate:
            self._stopped = reason
        self._last_stats = replace(engine.stats(healthy=False), running=0, waiting=0, cache_tokens_in_use=0)
        while not self._inbox.empty():
            if message := self._inbox.get():
                message[1](GenerationError(reason))
        engine.close(reason)
        self.engine = None
