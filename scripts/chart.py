"""Draws docs/images/chart.svg: the stored figures over HTTP, beside vLLM's."""

import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
PANELS = {
    "http_decode_tok_s": "Tokens per second (more is better)",
    "http_ttft_ms": "First token, ms (less is better)",
}


def stored(name: str) -> dict:
    return json.loads((DOCS / "figures" / f"{name}.json").read_text(encoding="utf-8"))


def draw_chart() -> None:
    vllm = stored("vllm")
    presets = vllm["presets"]
    sides = (
        ("fastlook", "#2563eb", -0.2, [stored(name) for name in presets]),
        (f"vLLM {vllm['version']}", "#9ca3af", 0.2, presets.values()),
    )
    # A fixed salt and no date: the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastlook"}):
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        figure.suptitle("One client over HTTP on an H100: bfloat16, random weights, separate runs")
        for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
            for label, color, shift, rows in sides:
                places = [at + shift for at in range(len(presets))]
                bars = axes.barh(places, [row[key] for row in rows], 0.38, color=color, label=label)
                axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set_title(title, loc="left", fontsize=10)
            axes.set_yticks(range(len(presets)), presets)
            axes.set(xticks=[], ylim=(len(presets) - 0.5, -0.5))
            axes.margins(x=0.15)
            axes.tick_params(left=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.legend(frameon=False, loc="upper right")
        figure.savefig(DOCS / "images" / "chart.svg", metadata={"Date": None})


if __name__ == "__main__":
    draw_chart()
