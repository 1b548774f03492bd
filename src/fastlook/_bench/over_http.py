"""Requests through a server: the real one on loopback, or anyone's."""

import json
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING, Any

from fastlook._bench import client
from fastlook._bench.workload import GREEDY, QUESTION
from fastlook._errors import GenerationError

if TYPE_CHECKING:
    from fastlook._bench.figures import Meter
    from fastlook._engine.model import Model


@dataclass
class Server:
    url: str  # OpenAI's base URL
    model: str | tuple[str, ...] | None  # several are taken in turn; if None, the first that it lists
    key: str | None = field(default=None, repr=False)

    def time(self, photos: list[bytes], tokens: int, clients: int, options: Mapping[str, Any]) -> Any:
        """The result of `client.time_requests`."""
        fields = {"model": self.model, "max_tokens": tokens, **options}
        job = pickle.dumps((self.url, self.key, fields, QUESTION, photos, clients))
        command = [sys.executable, "-I", "-S", client.__file__]
        finished = subprocess.run(command, input=job, capture_output=True, check=False)
        if finished.returncode:
            cause = finished.stderr.decode(errors="replace").strip()
            raise GenerationError(f"A request to {self.url} failed: {cause}")
        result = json.loads(finished.stdout)
        self.model = self.model or result["model"]
        if (written := min(answer["tokens"] for answer in result["answers"])) < tokens:
            raise GenerationError(
                f"An answer ended after {written} of {tokens} tokens. "
                "The server must honor ignore_eos, and have a context that is long enough."
            )
        return result


def decode_rate(answers: list[dict[str, float]]) -> float:
    return median((each["tokens"] - 1) / max(each["last_s"] - each["first_s"], 1e-9) for each in answers)


def http_figures(meter: "Meter") -> dict[str, float]:
    with serving(meter.model) as server:
        server.time([next(meter.photos)], min(meter.tokens, 8), 1, GREEDY)
        photos = [next(meter.photos) for _ in range(meter.runs)]
        answers = server.time(photos, meter.tokens, 1, GREEDY)["answers"]
    return {
        "http_ttft_ms": 1e3 * median(each["first_s"] for each in answers),
        "http_decode_tok_s": decode_rate(answers),
    }


@contextmanager
def serving(model: "Model") -> Iterator[Server]:
    from fastlook._server.app import create_app
    from fastlook._server.listener import listen, make_server

    server = make_server(create_app(model))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(
            target=server.run, args=([listener],), name="fastlook-bench-server", daemon=True
        )
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise GenerationError("The server did not start.")
                time.sleep(0.01)
            yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", model.name)
        finally:
            server.should_exit = True
            thread.join()
