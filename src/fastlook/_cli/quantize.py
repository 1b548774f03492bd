"""`fastlook quantize`: saves a quantized copy of a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fastlook._cli.flags import GENERATE_FLAGS, LOAD_FLAGS
from fastlook._cli.terminal import print_note
from fastlook._errors import InputError, writing
from fastlook._quant.scheme import Scheme


def _shared(name: str) -> Any:
    flag = (LOAD_FLAGS | GENERATE_FLAGS)[name]
    return typer.Option(metavar=flag.metavar, help=flag.help)


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a checkpoint folder.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The new folder.")],
    *,
    to: Annotated[str, typer.Option(metavar="KIND", help="int8, int4 or fp8.")],
    group_size: Annotated[int | None, _shared("group_size")] = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="hqq, gptq or rtn. Default: gptq with --calibration, else hqq for int4, else rtn.",
        ),
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Images and prompts for GPTQ, as JSONL or CSV.")
    ] = None,
    examples: Annotated[int, typer.Option(metavar="N", min=1, help="Most rows of the file to use.")] = 128,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most tokens in an answer written for calibration.")
    ] = 128,
    max_image_tokens: Annotated[int | None, _shared("max_image_tokens")] = None,
    device: Annotated[str | None, _shared("device")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="To calibrate in: bfloat16, float16 or float32.")
    ] = None,
    adapter: Annotated[str | None, _shared("adapter")] = None,
    vision_tower: Annotated[str | None, _shared("vision_tower")] = None,
    projector: Annotated[str | None, _shared("projector")] = None,
) -> None:
    """Save a quantized copy of a model, in a folder that loads by itself."""
    scheme = Scheme(to, group_size)  # type: ignore[arg-type]
    chosen = scheme.choose_method(method or ("gptq" if calibration else None))
    if chosen == "gptq" and calibration is None:
        raise InputError("GPTQ needs --calibration FILE: a JSONL or CSV list of images and prompts.")
    if chosen != "gptq" and (calibration or dtype or max_image_tokens):
        raise InputError(f"--calibration, --dtype and --max-image-tokens are for gptq, and not for {chosen}.")

    from fastlook._checkpoint.loader import open_checkpoint
    from fastlook._tools.examples import read_examples
    from fastlook._tools.export import Calibration, save_quantized
    from fastlook._tools.folder import check_destination

    out = out.expanduser()
    check_destination(out)  # like the examples, before anything is downloaded
    data = calibration and Calibration(
        read_examples(calibration, examples), max_tokens, max_image_tokens, dtype
    )
    checkpoint = open_checkpoint(model, adapter=adapter, vision_tower=vision_tower, projector=projector)
    with writing(out):
        save_quantized(checkpoint, out, scheme, data or chosen, device)
    size = sum(file.stat().st_size for file in out.iterdir())
    print_note(f"Saved {checkpoint.name} as {scheme} by {chosen} in {out} ({size / 2**20:,.0f} MiB).")
