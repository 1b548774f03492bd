"""Prints the figures of docs/speculation.md: `acceptance` on real weights, and `cost` on a GPU."""

import argparse
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from PIL import Image, ImageDraw

import fastlook
from fastlook._bench.figures import Meter
from fastlook._bench.folder import write_folder
from fastlook._bench.presets import PRESETS
from fastlook._bench.random_weights import RandomSource
from fastlook._bench.workload import GREEDY, photos
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.drafters import NgramDrafter
from fastlook._engine.model import load_checkpoint
from fastlook._engine.speculator import Account
from fastlook._runtime.sequence import Sequence

PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
NOTICE = (
    "The library will be closed on Monday for repairs to the roof. Books that are due on that day "
    "may be returned on Tuesday without a fine. The reading room opens again at nine in the morning."
)


def acceptance() -> None:
    import skimage.data

    folder = Path(skimage.data.__file__).parent
    describe = [{"prompt": "Describe this image in detail.", "images": [folder / name]} for name in PHOTOS]
    scan = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(scan).text(
        (20, 20), NOTICE.replace(". ", ".\n").replace(" on ", "\non "), "black", font_size=22
    )
    copy = [
        {
            "prompt": f"Copy out the text in the image exactly. A rough reading of it is: {NOTICE}",
            "images": [scan],
        }
    ]
    tasks = {
        "photos": describe,
        "photos, sampled": [request | {"temperature": 0.7, "seed": 0} for request in describe],
        "copying": copy,
    }
    for draft in (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "int4",
        "ngram",
    ):
        # Without backing off, so that the rate is that of every place in the answer.
        with patch.object(Account, "book"), fastlook.load(draft=draft, context=1024) as model:
            for task, requests in tasks.items():
                answers = model.generate_many(
                    [r | {"max_tokens": 64, "max_image_tokens": 64} for r in requests]
                )
                rates = [answer.acceptance_rate or 0 for answer in answers]
                tokens = sum(len(answer.token_ids) for answer in answers)
                print(f"{draft}, {task}: {sum(rates) / len(rates):.0%} over {tokens} tokens", flush=True)


class WrongDrafter(NgramDrafter):
    """Searches for n-grams, then proposes one token of 32,064, which random weights next to never choose."""

    active = False

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: [0] * counts[sequence] for sequence in super().propose(counts)}

    def may_propose(self, sequence: Sequence) -> bool:
        return self.active


def cost() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_folder(PRESETS["llava-next-7b"], Path(folder))
        checkpoint = replace(open_checkpoint(folder), weights=RandomSource())
        for quantize in (None, "int4"):
            drafter = WrongDrafter()
            with load_checkpoint(
                checkpoint, draft=drafter, speculate=4, quantize=quantize, context=4096
            ) as model:
                meter = Meter(model, photos(), tokens=256, runs=1)
                plain = meter.decode_rate(GREEDY)
                drafter.active = True
                backing_off = meter.decode_rate(GREEDY)
                with patch.object(Account, "book"):
                    checking = meter.decode_rate(GREEDY)
            print(
                f"{quantize or 'bf16'}: {plain:.0f} tok/s.",
                f"A step that checks 4 tokens costs {plain / checking:.2f} plain steps.",
                f"Drafts that are never accepted cost {plain / backing_off - 1:.1%}.",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", choices=("acceptance", "cost"))
    {"acceptance": acceptance, "cost": cost}[parser.parse_args().figures]()
