"""How transformers' `generate` is timed, eager and compiled."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

from fastlook._runtime.free_memory import free_and_total


@contextmanager
def _compiling() -> Iterator[dict[str, Any]]:
    """A static cache makes `generate` compile its decoding step."""
    import torch._inductor.config

    config = transformers.CompileConfig()
    config._compile_all_devices = True  # or a CPU would run eagerly under this name
    with torch._inductor.config.patch(coordinate_descent_tuning=True):
        yield {"cache_implementation": "static", "compile_config": config}


class Peer(ABC):
    _model: Any

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @abstractmethod
    def _next_input(self) -> Any:
        """Not timed."""

    @abstractmethod
    def _generate(self, given: Any, tokens: int, settings: dict[str, Any]) -> None:
        """Returns once that many tokens are on the host."""

    def eager(self, tokens: int, runs: int) -> dict[str, float]:
        """On a GPU the warm-up meets every length, since cuDNN builds a kernel for each."""
        return self._measure(tokens, runs, min(tokens, 8) if self._device.type == "cpu" else tokens)

    def compiled(self, tokens: int, runs: int) -> dict[str, float]:
        """The warm-up sizes the static cache."""
        with _compiling() as settings:
            return self._measure(tokens, runs, tokens, **settings)

    def second_token_s(self, tokens: int, compiles: bool) -> float:
        if not compiles:
            return self._token_times(2, {})[1]
        with _compiling() as settings:
            return self._token_times(tokens, settings)[1]

    def _measure(self, tokens: int, runs: int, warm_up_tokens: int, **settings: Any) -> dict[str, float]:
        first_call = self._seconds(warm_up_tokens, settings)
        if self._device.type == "cpu":  # a first token takes seconds, and its drift would swamp a difference
            timed = [self._token_times(tokens, settings) for _ in range(runs)]
            first = median(times[0] for times in timed)
            decoding = median(times[-1] - times[0] for times in timed)
        else:  # a clock in the loop would make the peer wait for the device on every token
            whole = median(self._seconds(tokens, settings) for _ in range(runs))
            first = median(self._seconds(1, settings) for _ in range(max(runs, 3)))
            decoding = whole - first
        return {"ttft_ms": 1e3 * first, "decode_tok_s": (tokens - 1) / decoding, "first_call_s": first_call}

    def _seconds(self, tokens: int, settings: dict[str, Any]) -> float:
        given = self._next_input()
        start = time.perf_counter()
        self._generate(given, tokens, settings)
        return time.perf_counter() - start

    def _token_times(self, tokens: int, settings: dict[str, Any]) -> list[float]:
        given, times = self._next_input(), []

        def clock(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            times.append(time.perf_counter() - start)
            return ids.new_zeros(len(ids), dtype=torch.bool)

        start = time.perf_counter()
        self._generate(given, tokens, settings | {"stopping_criteria": [clock]})
        return times[-tokens:]


class InFasterDtype:
    """A CPU's peer. Which dtype is faster depends on the processor, and may differ between the figures."""

    def __init__(self, load: Callable[[torch.dtype], Peer]) -> None:
        self._load, self._decodes_in = load, "bfloat16"

    def eager(self, tokens: int, runs: int) -> dict[str, Any]:
        peer = self._load(torch.bfloat16)
        tried, size = {"bfloat16": peer.eager(tokens, runs)}, peer._model.get_memory_footprint()
        del peer
        if 3 * size < free_and_total(torch.device("cpu"))[0]:  # twice the weights, and room to work
            tried["float32"] = self._load(torch.float32).eager(tokens, runs)
        soonest = min(tried, key=lambda dtype: tried[dtype]["ttft_ms"])
        self._decodes_in = max(tried, key=lambda dtype: tried[dtype]["decode_tok_s"])
        return tried[soonest] | {
            "decode_tok_s": tried[self._decodes_in]["decode_tok_s"],
            "ttft_dtype": soonest,
            "decode_dtype": self._decodes_in,
            "dtypes_tried": ",".join(tried),
        }

    def compiled(self, tokens: int, runs: int) -> dict[str, Any]:
        figures = self._load(getattr(torch, self._decodes_in)).compiled(tokens, runs)
        return {**figures, "ttft_dtype": self._decodes_in, "decode_dtype": self._decodes_in}
