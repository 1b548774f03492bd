"""Clients that keep a server busy: a fresh one on loopback, or the one at `--url`."""

import gc
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from fastlook._bench.over_http import Server, decode_rate, serving
from fastlook._bench.report import Report
from fastlook._bench.settings import LOADS, Load, Settings
from fastlook._bench.workload import unseen_photos

_OPTIONS = {"temperature": 0, "ignore_eos": True, "skip_special_tokens": False}
_WARM_UP_REQUESTS, _WARM_UP_TOKENS = 32, 16
_PROFILED_TOKENS = 128

Photos = dict[str, tuple[list[bytes], list[bytes]]]  # by load: those that warm up, and those that are timed


def run_loads(settings: Settings, report: Report) -> dict[str, Any]:
    if settings.url is None:
        return _run_here(settings, report)
    url = settings.url.rstrip("/")
    server = Server(
        url if urlsplit(url).path else f"{url}/v1", settings.loading.get("model"), settings.api_key
    )
    _measure(server, _photos(settings.loads), report)
    report.record({"url": server.url, "model": server.model})
    return report.as_json(None)


def _run_here(settings: Settings, report: Report) -> dict[str, Any]:
    with ThreadPoolExecutor(1) as meanwhile:
        photos = meanwhile.submit(_photos, settings.loads)
        from fastlook._bench.figures import profile_every_thread
        from fastlook._bench.on_disk import checkpoint_location
        from fastlook._bench.stopwatch import Stopwatch
        from fastlook._bench.timed_loading import load_timed, open_as_load_does

        with (
            checkpoint_location(settings) as location,
            load_timed(open_as_load_does(location, settings), settings, Stopwatch()) as model,
            serving(model) as server,
        ):
            report.record_model(model.name, model.device, model.dtype, model.context)
            model._ready_to_serve()  # as `fastlook serve` does
            try:
                _measure(server, photos.result(), report)
                if model.adapters:
                    model.clear_caches()  # the pictures are the same
                    server.model = model.adapters
                    _measure(server, photos.result(), report, " with adapters")
                if settings.profile:  # last, since the profiler leaves launches slower
                    load = LOADS[settings.loads[-1]]
                    traced = unseen_photos(load.size, load.clients)
                    with report.optional("profile"):
                        with profile_every_thread() as profiler:
                            server.time(traced, min(load.tokens, _PROFILED_TOKENS), load.clients, _OPTIONS)
                        profiler.export_chrome_trace(str(settings.profile))
            finally:
                gc.unfreeze()
    return report.as_json(model.device)


def _photos(names: tuple[str, ...]) -> Photos:
    """A load needs no warm-up after one that had as much, with pictures of its size."""
    photos: Photos = {}
    warmed: dict[tuple[int, int], int] = {}
    for name in names:
        load = LOADS[name]
        warm_up = min(load.clients, _WARM_UP_REQUESTS)
        if warm_up <= warmed.get(load.size, 0):
            warm_up = 0
        else:
            warmed[load.size] = warm_up
        made = unseen_photos(load.size, warm_up + load.requests)
        photos[name] = made[:warm_up], made[warm_up:]
    return photos


def _measure(server: Server, photos: Photos, report: Report, suffix: str = "") -> None:
    for name, (warm_up, timed) in photos.items():
        with report.optional(name + suffix):
            if warm_up:
                server.time(warm_up, min(LOADS[name].tokens, _WARM_UP_TOKENS), len(warm_up), _OPTIONS)
            report.record_load(name + suffix, _figures(server, LOADS[name], timed))


def _figures(server: Server, load: Load, photos: list[bytes]) -> dict[str, float]:
    result = server.time(photos, load.tokens, load.clients, _OPTIONS)
    answers = result["answers"]
    firsts, pauses = ([1e3 * each[key] for each in answers] for key in ("first_s", "pause_s"))
    return {
        "prompt_tokens": answers[0]["prompt_tokens"],
        "requests_per_s": len(answers) / result["seconds"],
        "ttft_ms": median(firsts),
        "worst_ttft_ms": max(firsts),
        "longest_pause_ms": median(pauses),
        "worst_pause_ms": max(pauses),
        "decode_tok_s": decode_rate(answers),
    }
