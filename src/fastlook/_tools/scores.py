"""How far one model's next-token predictions are from another's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastlook._errors import GenerationError


@dataclass(frozen=True)
class Scores:
    """Means over the answers' tokens."""

    tokens: int
    kl_divergence: float  # of the quantized model from the reference, in nats
    top1_agreement: float  # the share of places at which both would choose the same token
    perplexity: float
    reference_perplexity: float


def score(predictions: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Scores:
    """From the reference's logits [n, vocab], the quantized model's, and the n tokens that came next."""
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for reference_logits, logits, tokens in predictions:
        expected, actual = reference_logits.double().log_softmax(-1), logits.double().log_softmax(-1)
        places = tokens.to(logits.device)[:, None]
        measures = (
            expected.exp() * (expected - actual),
            expected.argmax(-1) == actual.argmax(-1),
            -actual.gather(1, places),
            -expected.gather(1, places),
        )
        sums += torch.stack([measure.sum().double() for measure in measures]).cpu()
        count += len(tokens)
    divergence, agreement, loss, reference_loss = (sums / count).tolist()
    if not sums.isfinite().all():
        which = "quantized" if math.isfinite(reference_loss) else "unquantized"
        raise GenerationError(f"The {which} model's logits are not finite. Try --dtype bfloat16 or float32.")
    return Scores(count, divergence, agreement, math.exp(loss), math.exp(reference_loss))
