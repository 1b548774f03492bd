"""Prints the quality table of docs/quantization.md. The photos are those that scikit-image ships."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import skimage.data
import torch
from torch import Tensor

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.sources import TensorSource
from fastlook._checkpoint.weights import Weights
from fastlook._engine.model import load_checkpoint
from fastlook._engine.options import DEFAULT_MODEL
from fastlook._models.decoder import Decoder
from fastlook._models.layers.loader import Loader
from fastlook._models.registry import family_of
from fastlook._ops.reference import Ops
from fastlook._ops.types import Linear
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from fastlook._tools.calibration import calibrate
from fastlook._tools.examples import Example
from fastlook._tools.exchanges import answer_examples
from fastlook._tools.inventory import take_inventory
from fastlook._tools.passages import Passage, embed_passage, run_passage
from fastlook._tools.scores import score

JUDGED_PHOTOS = (
    "astronaut.png camera.png chelsea.png coffee.png coins.png hubble_deep_field.jpg rocket.jpg text.png"
)
JUDGED_PROMPTS = ("Describe this image in detail.", "Write a short story about this picture.")
CALIBRATION_PHOTOS = "brick.png cell.png clock_motion.png grass.png gravel.png horse.png ihc.png retina.jpg"
CALIBRATION_PROMPTS = (
    "What do you see? Give a full description.",
    "Explain what this could be used for, and why.",
    "Write a paragraph for a school book about what is shown here.",
)
MAX_TOKENS = MAX_IMAGE_TOKENS = 64
ROWS = [
    (Scheme("fp8"), "rtn"),
    (Scheme("int8"), "rtn"),
    (Scheme("int8"), "gptq"),
    *((Scheme("int4", size), method) for size in (128, 64, 32) for method in ("rtn", "hqq", "gptq")),
]


def examples(photos: str, prompts: tuple[str, ...]) -> list[Example]:
    folder = Path(skimage.data.__file__).parent
    return [Example(photo, prompt, (folder / photo,)) for photo in photos.split() for prompt in prompts]


def prepare(checkpoint: Checkpoint) -> tuple[list[Passage], list[list[int]], list[Passage], torch.device]:
    """The judged passages and their answers, and the calibration passages. The tower runs only here."""
    judged, others = (
        examples(JUDGED_PHOTOS, JUDGED_PROMPTS),
        examples(CALIBRATION_PHOTOS, CALIBRATION_PROMPTS),
    )
    with load_checkpoint(checkpoint, dtype="float32", context=2048) as model:
        exchanges = answer_examples(model, checkpoint, judged + others, MAX_TOKENS, MAX_IMAGE_TOKENS)
        passages = [embed_passage(model._runner, each.prompt, each.answer) for each in exchanges]
    answers = [each.answer for each in exchanges]
    return passages[: len(judged)], answers[: len(judged)], passages[len(judged) :], model.device


@torch.inference_mode()
def table(name: str) -> Iterator[str]:
    """Weights are dequantized to float32, so that the table shows their error and no kernel's."""
    checkpoint = open_checkpoint(name)
    family = family_of(checkpoint)
    judged, answers, calibration, device = prepare(checkpoint)
    weights = Weights(checkpoint.weights, device, torch.float32)
    inventory = take_inventory(family, checkpoint.weights)
    plain = {name: weights.tensor(name, *shape) for name, shape in inventory.plain.items()}
    exact = {name: weights.tensor(name, *shape) for name, shape in inventory.quantized.items()}
    count = sum(matrix.numel() for matrix in exact.values())
    tokens = torch.tensor([token for answer in answers for token in answer])

    def run(matrices: dict[str, Tensor]) -> tuple[Decoder, Tensor]:
        changed = replace(weights, source=TensorSource(plain | matrices))
        (decoder,) = family.load_decoders(Loader(changed, Ops(device, torch.float32)))
        states = [run_passage(decoder, p)[-len(answer) :] for p, answer in zip(judged, answers, strict=True)]
        return replace(decoder, blocks=[]), torch.cat(states)

    top, states = run(exact)
    expected = top.logits(states)
    assert top.head and isinstance(top.head.linear.weight, Tensor)
    int8_top = replace(
        top, head=top.head._replace(linear=Linear(make_quantizer(Scheme("int8"))(top.head.linear.weight)))
    )

    def row(label: str, bits: float, error: float, states: Tensor) -> str:
        own, with_head = (score([(expected, each.logits(states), tokens)]) for each in (top, int8_top))
        return (
            f"| {label} | {bits:.2f} | {error:.2%} | {own.kl_divergence:.4f} | {own.top1_agreement:.1%} | "
            f"{own.perplexity:.3f} | {with_head.kl_divergence:.4f} | {with_head.top1_agreement:.1%} |"
        )

    seen = sum(len(passage.hidden) for passage in calibration)
    yield f"{name} on {device}: {len(tokens)} answer tokens judged; GPTQ calibrated on {seen} tokens.\n"
    yield "| Scheme | Method | Bits | Weight error | KL | Top-1 | Perplexity | KL + head | Top-1 + head |"
    yield "| --- | --- |" + " ---: |" * 7
    yield row("unquantized | ", 16, 0, states)
    for scheme, method in ROWS:
        if method == "gptq":
            packed = calibrate(family, weights, calibration, scheme)
        else:
            quantizer = make_quantizer(scheme, method)
            packed = ((name, quantizer(matrix)) for name, matrix in exact.items())
        matrices = {name: weight.dequantize() for name, weight in packed}
        squares = [((matrices[name] - m).square().sum(), m.square().sum()) for name, m in exact.items()]
        error, size = torch.tensor(squares).sum(0).sqrt().tolist()
        bits = 8 * sum(scheme.matrix_bytes(*matrix.shape) for matrix in exact.values()) / count
        yield row(f"{scheme} | {method}", bits, error / size, run(matrices)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    for line in table(parser.parse_args().model):
        print(line, flush=True)
