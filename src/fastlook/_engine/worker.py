"""The thread that owns a model's loop. Other threads reach it only through its inbox."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from queue import SimpleQueue

import torch

from fastlook._engine.answer import Stats
from fastlook._engine.loop import Loop
from fastlook._engine.request import Request
from fastlook._errors import GenerationError
from fastlook._kernels.cpu.processor import end_idle_threads
from fastlook._runtime.runner import Runner

_CLOSED = "The model is closed. Load it again to use it."
_FORKED = "A model does not survive a fork. Load it in the process that uses it."


class Worker:
    def __init__(self, runner: Runner, make_loop: Callable[[Runner], Loop] = Loop) -> None:
        self.loop: Loop | None = make_loop(runner)
        self._last_stats = self.loop.stats(healthy=False)
        # SimpleQueue.put is safe inside finalizers, from where dropped streams cancel.
        self._inbox: SimpleQueue[Request | Callable[[Loop], None] | None] = SimpleQueue()
        self._stopped: str | None = None
        self._process = os.getpid()
        self._gate = threading.RLock()  # nothing enters the inbox after its last reading
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(ready,), name="fastlook", daemon=True)
        self._on_cpu = runner.ops.device.type == "cpu"
        if self._on_cpu:
            end_idle_threads()  # those that loaded the weights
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

    def submit(self, request: Request) -> None:
        if self._on_cpu:
            end_idle_threads()
        with self._gate:
            self.check_open()
            self._inbox.put(request)

    def cancel(self, request: Request) -> None:
        if not request.job.finished:
            self._inbox.put(lambda loop: loop.cancel(request))

    def clear_caches(self) -> None:
        self._inbox.put(lambda loop: loop.clear_caches())

    def stats(self) -> Stats:
        loop = self.loop
        healthy = not self._stopped and os.getpid() == self._process
        return loop.stats(healthy) if loop else self._last_stats

    def close(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, ready: Future[None]) -> None:
        assert self.loop
        device = self.loop.runner.ops.device
        reason = _CLOSED
        try:
            with (
                torch.inference_mode(),
                torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            ):
                self.loop.warm_up()
                ready.set_result(None)
                self._serve(self.loop)
        except BaseException as error:
            cause = f"{type(error).__name__}: {error}".rstrip(". ")
            reason = f"The engine stopped: {cause}. Load the model again."
            if ready.done():
                logging.getLogger("fastlook").exception("The engine stopped.")
            else:
                ready.set_exception(error)
        self._shut_down(self.loop, reason)

    def _serve(self, loop: Loop) -> None:
        while True:
            while loop.idle or not self._inbox.empty():
                message = self._inbox.get()
                if message is None:
                    return
                if isinstance(message, Request):
                    loop.add(message)
                else:
                    message(loop)
                del message  # or an idle model would keep its last request's images
            loop.turn()

    def _shut_down(self, loop: Loop, reason: str) -> None:
        with self._gate:
            self._stopped = reason
        self._last_stats = replace(loop.stats(healthy=False), running=0, waiting=0, cache_tokens_in_use=0)
        while not self._inbox.empty():
            if isinstance(message := self._inbox.get(), Request):
                loop.add(message)
        loop.abandon(reason)
        self.loop = None
