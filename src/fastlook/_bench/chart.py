"""Draws results with matplotlib: `python -m fastlook._bench.chart OUT.svg RESULT.json...`."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastlook._bench.settings import RESULT_FORMAT
from fastlook._errors import InputError

_PANELS = {
    "decode_tok_s": "Tokens per second (more is better)",
    "ttft_ms": "First token, ms (less is better)",
}
_OURS, _PEERS = "#2563eb", "#9ca3af"
Bar = tuple[str, Mapping[str, Any], bool]  # its label, its figures, and whether they are fastlook's


def draw_chart(result_files: Sequence[Path], svg: Path) -> None:
    """One bar for each result, then one for each of their peers."""
    results = [_read(file) for file in result_files]
    several_models = len({result["model"] for result in results}) > 1
    ours: list[Bar] = []
    peers: dict[str, dict[str, Any]] = {}
    for result in results:
        model = f"{result['model']}: " if several_models else ""
        ours.append((f"{model}fastlook {result['quantize'] or result['dtype']}", result, True))
        peers |= {model + name: figures for name, figures in result["peers"].items()}
    machines = sorted({result["hardware"].get("gpu", result["hardware"]["cpu"]) for result in results})
    title = ("" if several_models else f"{results[0]['model']} on ") + ", ".join(machines)
    draw_bars(title, ours + [(label, row, False) for label, row in peers.items()], svg)


def draw_bars(title: str, bars: Sequence[Bar], svg: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    labels, rows, are_ours = zip(*bars, strict=True)
    colors = [_OURS if is_ours else _PEERS for is_ours in are_ours]
    # A fixed salt and no date: the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastlook", "text.parse_math": False}):
        figure = Figure(figsize=(9, 1.1 + 0.3 * len(rows)), layout="constrained")
        figure.suptitle(title)
        for axes, (key, name) in zip(figure.subplots(1, 2, sharey=True), _PANELS.items(), strict=True):
            drawn = axes.barh(range(len(rows)), [row[key] for row in rows], color=colors, tick_label=labels)
            axes.bar_label(drawn, fmt="{:,.0f}", padding=3)
            axes.set_title(name, loc="left", fontsize=10)
            axes.set(xticks=[], ylim=(len(rows) - 0.4, -0.6))
            axes.margins(x=0.15)
            axes.tick_params(left=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(svg, format="svg", metadata={"Date": None})


def _read(file: Path) -> dict[str, Any]:
    result = json.loads(file.read_text(encoding="utf-8"))
    if not isinstance(result, dict) or result.get("format") != RESULT_FORMAT:
        raise InputError(f"{file} is not a result of this version's `fastlook bench --json`.")
    return result


if __name__ == "__main__":
    draw_chart([Path(name) for name in sys.argv[2:]], Path(sys.argv[1]))
