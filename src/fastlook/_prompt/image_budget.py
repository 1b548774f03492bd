"""Plans for a prompt's images that fit the context."""

import warnings
from bisect import bisect_right
from collections.abc import Sequence

from fastlook._errors import FastlookWarning
from fastlook._media.picture import ImagePlan
from fastlook._models.family import Vision

_ANSWER_TOKENS = 512  # left free when images are shrunk, or a quarter of a small context


def fit_images(
    vision: Vision, sizes: Sequence[tuple[int, int]], caps: Sequence[int | None], text: int, context: int
) -> list[ImagePlan]:
    """Each image's plan within its cap, beside `text` other tokens. The smallest plans if none fit."""

    def plans_within(limit: int | None) -> list[ImagePlan]:
        return [
            vision.plan(width, height, tightest(cap, limit), len(sizes))
            for (width, height), cap in zip(sizes, caps, strict=True)
        ]

    def length(plans: list[ImagePlan]) -> int:
        return text + sum(repeats for plan in plans for _, repeats in vision.expand(plan))

    wanted = plans_within(None)
    if length(wanted) <= context:
        return wanted
    # One limit for all, so the largest images give way first.
    target = prompt_room(context)
    limit = bisect_right(range(1, context + 1), target, key=lambda limit: length(plans_within(limit)))
    plans = plans_within(max(limit, 1))
    if length(plans) <= context:
        warnings.warn(
            f"At full detail the prompt takes {length(wanted):,} tokens and the context holds {context:,}, "
            f"so its images were shrunk and it takes {length(plans):,}. "
            "Set max_image_tokens, or load the model with a larger context.",
            FastlookWarning,
            stacklevel=2,
        )
    return plans


def prompt_room(context: int) -> int:
    return context - min(_ANSWER_TOKENS, context // 4)


def tightest(*caps: int | None) -> int | None:
    return min((cap for cap in caps if cap is not None), default=None)
