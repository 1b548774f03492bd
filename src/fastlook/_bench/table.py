"""A result as text for people."""

from typing import Any

_FIGURES = {
    "ttft_ms": "First token, ms",
    "video_decode_ms": "  of which decoding the clip",
    "decode_tok_s": "Decoding, tokens/s",
    "bandwidth_fraction": "Share of memory bandwidth",
    "followup_ttft_ms": "First token of a follow-up, ms",
    "sampled_decode_tok_s": "Decoding with sampling, tokens/s",
    "schema_decode_tok_s": "Decoding under a schema, tokens/s",
    "plain_decode_tok_s": "Decoding without drafts, tokens/s",
    "cycle_cost": "A cycle of drafts, in plain steps",
    "acceptance": "Share of drafts accepted",
    "adapter_decode_tok_s": "Decoding with an adapter, tokens/s",
    "labels_ms": "Classifying, ms",
    "http_ttft_ms": "First token over HTTP, ms",
    "http_decode_tok_s": "Decoding over HTTP, tokens/s",
    "images_per_s": "Images/s, submitted together",
    "page_decode_tok_s": "Decoding after a page, tokens/s",
    "pages_per_s": "Pages/s, submitted together",
    "ocr_pages_per_s": "Pages/s, from a PDF with ocr",
    "peak_memory_gib": "Peak memory, GiB",
    "startup_s": "Start-up, s",
    "load_s": "Weights, s",
    "torch_import_s": "Importing torch, s",
}
_LOAD_FIGURES = {
    "prompt_tokens": "Tokens in",
    "requests_per_s": "Requests/s",
    "ttft_ms": "First token, ms",
    "worst_ttft_ms": "  the worst",
    "longest_pause_ms": "Longest pause in a stream, ms",
    "worst_pause_ms": "  the worst",
    "decode_tok_s": "Decoding, tokens/s a stream",
}


def as_table(result: dict[str, Any]) -> str:
    heading = result.get("url", "")
    if hardware := result.get("hardware"):
        heading = (
            f"{result['model']} in {result['quantize'] or result['dtype']} "
            f"on {hardware.get('gpu', hardware['cpu'])}"
        )
    if result.get("loads") == {}:
        return heading
    if "loads" in result:
        return _table(f"{heading}\nMedians over each load's requests\n", _LOAD_FIGURES, result["loads"])
    heading += (
        f"\n{result['prompt_tokens']:,} tokens in, {result['max_tokens']:,} out; "
        f"medians of {result['runs']} run(s); {result['kernel_cache']} kernel cache\n"
    )
    return _table(heading, _FIGURES, {"fastlook": result, **result["peers"]})


def _table(heading: str, labels: dict[str, str], columns: dict[str, dict[str, Any]]) -> str:
    rows = [["", *columns]]
    for key, label in labels.items():
        if key in next(iter(columns.values()), ()):
            rows.append([label, *(_shown(each.get(key, "")) for each in columns.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for label, *cells in rows
    ]
    return "\n".join([heading, *map(str.rstrip, lines)])


def as_line(figures: dict[str, Any]) -> str:
    return " ".join(f"{key}={_shown(value)}" for key, value in figures.items() if value is not None)


def _shown(value: object) -> str:
    return f"{value:,.{1 if value >= 100 else 2}f}" if isinstance(value, float) else str(value)
