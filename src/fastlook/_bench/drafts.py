"""What drafting costs, beside the same model without it."""

from statistics import median
from typing import Any

from fastlook._bench.figures import Meter
from fastlook._bench.workload import GREEDY


def drafting_figures(meter: Meter) -> dict[str, Any]:
    """A cycle drafts as many tokens as it may, and verifies them."""
    model = meter.model
    engine, before = model._worker.engine, model.stats()
    speculator = engine and engine.speculator
    assert speculator
    speculator.adapts, cycles = False, []
    for _ in range(meter.runs + 1):  # the first is a warm-up
        accepted = model.stats().accepted_tokens
        run = meter.uncached(next(meter.photos), meter.tokens, GREEDY)
        steps = meter.tokens - 1 - (model.stats().accepted_tokens - accepted)
        cycles.append((run.last_s - run.first_s) / steps)
    speculator.adapts, after = True, model.stats()
    drafted = after.drafted_tokens - before.drafted_tokens
    acceptance = (after.accepted_tokens - before.accepted_tokens) / max(drafted, 1)
    return {"cycle_ms": 1e3 * median(cycles[1:]), "acceptance": acceptance}


def against_plain(figures: dict[str, Any], plain: Meter) -> dict[str, float]:
    rate = plain.decode_rate(GREEDY)
    return {
        "plain_decode_tok_s": rate,
        "cycle_cost": figures["cycle_ms"] / 1e3 * rate,
        "draft_speedup": figures["decode_tok_s"] / rate,
    }
