"""The reference job through the real server, on loopback."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from fastlook._bench import client
from fastlook._bench.figures import Meter, check_length
from fastlook._bench.workload import GREEDY, QUESTION
from fastlook._errors import GenerationError


def http_figures(meter: Meter) -> dict[str, float]:
    with _serving(meter) as port:
        _ask(meter, port, min(meter.tokens, 8))
        runs = [_ask(meter, port, meter.tokens) for _ in range(meter.runs)]
    return {
        "http_ttft_ms": 1e3 * median(run["first_s"] for run in runs),
        "http_decode_tok_s": median((meter.tokens - 1) / (run["last_s"] - run["first_s"]) for run in runs),
    }


def _ask(meter: Meter, port: int, tokens: int) -> dict[str, float]:
    meter.model.clear_caches()
    fields = json.dumps({"model": meter.model.name, "max_tokens": tokens, **GREEDY})
    command = [sys.executable, "-I", "-S", client.__file__, str(port), QUESTION, fields]
    finished = subprocess.run(command, input=next(meter.photos), capture_output=True, check=False)
    if finished.returncode:
        raise GenerationError(f"The HTTP request failed: {finished.stderr.decode(errors='replace').strip()}")
    run = json.loads(finished.stdout)
    check_length(run["tokens"], tokens)
    return run


@contextmanager
def _serving(meter: Meter) -> Iterator[int]:
    from fastlook._server.app import create_app
    from fastlook._server.listener import listen, make_server

    server = make_server(create_app(meter.model))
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
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
