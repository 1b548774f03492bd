"""`fastlook bench`: the reference job's figures on this machine."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fastlook._bench.presets import PRESETS
from fastlook._bench.run import run_benchmark
from fastlook._bench.settings import LOADS, PEERS, Settings
from fastlook._bench.speech_presets import SPEECH_PRESETS
from fastlook._bench.table import as_line, as_table
from fastlook._cli.flags import with_drafting_flags
from fastlook._cli.terminal import print_error, print_json, print_note, print_piece


@with_drafting_flags
def bench(
    *,
    preset: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"Random weights at true shapes, with no download: {', '.join(PRESETS | SPEECH_PRESETS)}.",
        ),
    ] = None,
    runs: Annotated[int, Option(metavar="N", help="Timed runs behind each median.")] = Settings.runs,
    max_tokens: Annotated[int, Option(metavar="N", help="Tokens in each answer.")] = Settings.max_tokens,
    sampled: Annotated[bool, Option("--sampled", help="Also decode with top-k and top-p.")] = False,
    schema: Annotated[bool, Option("--schema", help="Also decode under a JSON schema.")] = False,
    http: Annotated[bool, Option("--http", help="Also ask through the server, on loopback.")] = False,
    video: Annotated[
        bool, Option("--video", help="Time a 30-second 720p clip instead, beside transformers.")
    ] = False,
    requests: Annotated[
        int | None, Option(metavar="N", help="Also submit N images together, with answers half as long.")
    ] = None,
    pages: Annotated[
        int | None, Option(metavar="N", help="Also read pages: one, many together, and a PDF of N with ocr.")
    ] = None,
    labels: Annotated[int | None, Option(metavar="N", help="Also classify the photo among N labels.")] = None,
    adapters: Annotated[
        int | None,
        Option(metavar="N", help="Also run N random rank-16 adapters, which a load takes in turn."),
    ] = None,
    load: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"Time clients over HTTP instead: {', '.join(LOADS)}. May be repeated."),
    ] = None,
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="Send the loads to this OpenAI base URL, and load no model."),
    ] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", help="The key of the server at --url.")] = None,
    from_disk: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write the preset's weights here once, and load them from there."),
    ] = None,
    peer: Annotated[
        str | None, Option(metavar="NAME", help=f"Also time a peer: {' or '.join(PEERS)}.")
    ] = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Chrome trace of one request, or of the last load.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    loading: dict[str, Any],
) -> None:
    """Measure speed and memory: one 1024x768 photo and a short question."""
    settings = Settings(
        preset=preset,
        loading=loading,
        runs=runs,
        max_tokens=max_tokens,
        sampled=sampled,
        schema=schema,
        http=http,
        video=video,
        requests=requests,
        pages=pages,
        labels=labels,
        adapters=adapters,
        from_disk=from_disk,
        peer=peer,
        profile=profile,
        loads=tuple(dict.fromkeys(load or ())),
        url=url,
        api_key=api_key,
    )
    result = run_benchmark(settings, progress=lambda figures: print_note(as_line(figures)))
    if as_json:
        print_json(result)
    else:
        print_piece(as_table(result) + "\n")
    for part, error in result["errors"].items():
        print_error(f"{part} could not be measured: {error}")
    if result["errors"]:
        raise typer.Exit(1)
