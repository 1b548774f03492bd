from types import SimpleNamespace

import pytest
import torch

from fastlook._bench import peer


class Scripted(peer.Peer):
    """On a clock of its own: each call's first token takes the next of `waits`, and the others 0.1 s."""

    def __init__(self, device, waits):
        super().__init__(torch.device(device))
        self.now, self.waits, self.clocks = 0.0, iter(waits), 0

    def _next_input(self):
        self.now += 100

    def _generate(self, given, tokens, settings):
        for step in [next(self.waits), *[0.1] * (tokens - 1)]:
            self.now += step
            for clock in settings.get("stopping_criteria", ()):
                self.clocks += 1
                assert clock(torch.zeros(1, 1), None).tolist() == [False]


def measure(monkeypatch, device, waits):
    scripted = Scripted(device, waits)
    monkeypatch.setattr(peer, "time", SimpleNamespace(perf_counter=lambda: scripted.now))
    return scripted.eager(tokens=11, runs=3), scripted.clocks


def test_a_drifting_first_token_stays_out_of_the_rate_on_a_cpu(monkeypatch):
    figures, _ = measure(monkeypatch, "cpu", [20, 9, 15, 12])
    assert figures == pytest.approx({"ttft_ms": 12_000, "decode_tok_s": 10, "first_call_s": 20.7})


def test_no_clock_runs_between_tokens_on_a_gpu(monkeypatch):
    figures, clocks = measure(monkeypatch, "cuda", [20, *[2] * 6])
    assert figures == pytest.approx({"ttft_ms": 2000, "decode_tok_s": 10, "first_call_s": 21})
    assert clocks == 0


def test_start_up_ends_at_the_second_token(monkeypatch):
    scripted = Scripted("cuda", [20])
    monkeypatch.setattr(peer, "time", SimpleNamespace(perf_counter=lambda: scripted.now))
    assert scripted.second_token_s(11, compiles=False) == pytest.approx(20.1)
