"""`fastlook eval`: what a model loses when it is quantized."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fastlook._cli.flags import GENERATE_FLAGS, with_checkpoint_flags
from fastlook._cli.terminal import print_json, print_note
from fastlook._engine.options import take_parts
from fastlook._errors import InputError
from fastlook._quant.scheme import Scheme


@with_checkpoint_flags
def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="The unquantized model: a hub name or a folder.")
    ],
    *,
    against: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A saved quantized model to judge, in place of --quantize."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Images and prompts, as JSONL or CSV. Default: a few built-in ones."
        ),
    ] = None,
    examples: Annotated[int, typer.Option(metavar="N", min=1, help="Most rows of the file to use.")] = 128,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most tokens in an answer that the model writes.")
    ] = 64,
    max_image_tokens: Annotated[
        int | None, typer.Option(metavar="N", help=GENERATE_FLAGS["max_image_tokens"].help)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    loading: dict[str, Any],
) -> None:
    """Measure how far a quantized model's predictions are from the unquantized model's."""
    kind, group_size = loading.pop("quantize", None), loading.pop("group_size", None)
    if (kind is None) == (against is None) and (kind is not None or "kv_dtype" not in loading):
        raise InputError(
            "Give one of --quantize (int8, int4 or fp8) and --against (a saved quantized model), "
            "or --kv-dtype fp8 alone."
        )
    if kind is None and group_size is not None:
        raise InputError("--group-size goes with --quantize: a saved model has its own.")
    scheme = None if kind is None else Scheme(kind, group_size)

    from fastlook._checkpoint.loader import open_checkpoint
    from fastlook._tools import evaluation
    from fastlook._tools.examples import read_examples

    rows = None if data is None else read_examples(data, examples, loading.get("limits"))
    original = open_checkpoint(model, **take_parts(loading))
    quantized = scheme if against is None else open_checkpoint(against)
    scores = evaluation.evaluate(
        original, quantized, rows, max_tokens=max_tokens, max_image_tokens=max_image_tokens, loading=loading
    )
    if as_json:
        print_json(asdict(scores))
        return
    print(f"Answer tokens    {scores.tokens:,}")
    print(f"KL divergence    {scores.kl_divergence:.5f} nats a token")
    print(f"Top-1 agreement  {scores.top1_agreement:.1%}")
    print(f"Perplexity       {scores.perplexity:.3f} (unquantized: {scores.reference_perplexity:.3f})")
    if data is None:
        print_note("These are built-in examples. Pass --data FILE to measure on your own.")
