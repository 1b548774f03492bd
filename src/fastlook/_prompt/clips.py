"""A prompt's clips: sampled, fitted to the context and decoded."""

import hashlib
import warnings
from collections.abc import Callable, Sequence

from fastlook._errors import FastlookWarning
from fastlook._limits import Limits
from fastlook._media.cache import PictureReader
from fastlook._media.picture import ImagePlan, Picture
from fastlook._media.video.clip import Clip, Deadline
from fastlook._media.video.reader import ClipReader
from fastlook._models.video import ClipPlan, FrameSampling, Video
from fastlook._prompt.image_budget import tightest
from fastlook._prompt.messages import VideoPart

_LIST_FPS = 1.0  # where neither the request nor the checkpoint gives a rate
# A clip that does not fit gets this share of the context, or a power of it. Such coarse steps keep its plan,
# and so its frames and prefix, the same while a conversation about it grows.
_SHARE = 0.75

Group = tuple[Picture, ImagePlan]


class Clips:
    """Thread-safe."""

    def __init__(self, video: Video, limits: Limits, pictures: PictureReader, context: int) -> None:
        self.reader = ClipReader(limits, pictures)
        self._video, self._limits, self._context = video, limits, context

    def read(
        self, parts: Sequence[VideoPart], default: FrameSampling, room: int, length: Callable[[ClipPlan], int]
    ) -> list[tuple[str, list[Group]]]:
        """Each clip's text and groups of frames. Together they fit `room` tokens, if any plan does."""
        video, deadline = self._video, Deadline(self._limits)
        samplings = [default._replace(**dict(part.sampling)) for part in parts]
        clips = [
            self.reader.open(part.source, sampling.fps or video.fps or _LIST_FPS, deadline)
            for part, sampling in zip(parts, samplings, strict=True)
        ]
        results = []
        for clip, plan in zip(clips, self._fit(clips, samplings, room, length), strict=True):
            frames = clip.frames(plan.indices, plan.size, video.resize, deadline)
            self.reader.trim()
            groups = []
            for at, each in zip(range(0, len(plan.indices), video.group), plan.plans, strict=True):
                span = slice(at, at + video.group)
                digest = hashlib.sha256(b"".join([b"frames ", *frames.digests[span]])).digest()
                groups.append((Picture(frames.pixels[span], digest), each))
            results.append((plan.text, groups))
        return results

    def _fit(
        self, clips: list[Clip], samplings: list[FrameSampling], room: int, length: Callable[[ClipPlan], int]
    ) -> list[ClipPlan]:
        def plans_within(limit: int | None) -> list[ClipPlan]:
            return [self._plan(clip, each, limit) for clip, each in zip(clips, samplings, strict=True)]

        plans, limit = plans_within(None), self._context
        taken = wanted = sum(map(length, plans))
        while taken > room and limit > 1:
            limit = int(limit * _SHARE)
            plans = plans_within(limit)
            taken = sum(map(length, plans))
        if taken < wanted:
            warnings.warn(
                f"At full detail the video takes {wanted:,} tokens and the context holds {self._context:,}, "
                f"so it was cut to {sum(len(plan.indices) for plan in plans):,} frames and {taken:,} tokens. "
                "Set max_video_tokens, or load the model with a larger context.",
                FastlookWarning,
                stacklevel=2,
            )
        return plans

    def _plan(self, clip: Clip, sampling: FrameSampling, limit: int | None) -> ClipPlan:
        """Under a budget, frames get smaller first, and then fewer."""
        video, timeline = self._video, clip.timeline
        budget = tightest(sampling.max_video_tokens, limit)
        if clip.is_sampled:
            count = min(timeline.frames, video.most_frames(sampling))
        else:
            count = video.count(timeline, sampling)
        plan = video.plan(timeline, video.choose(timeline, count), None)
        if budget is None or _tokens(plan) <= budget:
            return plan
        groups = min(len(plan.plans), max(budget // min(video.least_tokens, plan.plans[0].tokens), 1))
        while True:
            indices = video.choose(timeline, min(count, groups * video.group))
            plan = video.plan(timeline, indices, budget // groups)
            if groups == 1 or _tokens(plan) <= budget:
                return plan
            groups -= 1


def _tokens(plan: ClipPlan) -> int:
    return sum(each.tokens for each in plan.plans)
