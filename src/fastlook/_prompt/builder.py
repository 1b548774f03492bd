"""A request's text and images to a Prompt."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeGuard

from fastlook._errors import ContextLengthError, InputError, LimitError
from fastlook._limits import Limits
from fastlook._media.cache import PictureReader
from fastlook._media.picture import ImagePlan, Picture
from fastlook._media.reader import snapshot
from fastlook._media.video.reader import is_frame
from fastlook._models.family import Vision
from fastlook._models.video import ClipPlan, FrameSampling
from fastlook._prompt.clips import Clips, Group
from fastlook._prompt.encoding import TextEncoder
from fastlook._prompt.image_budget import fit_images, prompt_room, tightest
from fastlook._prompt.messages import (
    LOW_DETAIL_TOKENS,
    ImagePart,
    Message,
    VideoPart,
    checked_text,
    image_parts,
    plain_json,
    read_messages,
    video_parts,
)
from fastlook._prompt.prompt import MediaItem, Prompt, assemble, place_image
from fastlook._prompt.template import ChatTemplate
from fastlook._prompt.thinking import SWITCH, Thinking

if TYPE_CHECKING:
    from fastlook._checkpoint.checkpoint import Checkpoint

_MAX_DECODING_THREADS = 8


class PromptBuilder:
    """Thread-safe."""

    def __init__(self, checkpoint: "Checkpoint", vision: Vision | None, limits: Limits, context: int) -> None:
        self._name = checkpoint.name
        self._vision = vision
        self._limits = limits
        self.context = context
        self.pictures = PictureReader(limits)
        reserved = checkpoint.eos_token_ids | ({vision.image_token_id} if vision else set())
        video = vision.video if vision else None
        self.clips = Clips(video, limits, self.pictures, context) if video else None
        self._encoder = TextEncoder(checkpoint.tokenizer, reserved, [video.placeholder] if video else [])
        self._template = ChatTemplate(
            checkpoint.tokenizer,
            checkpoint.chat_template,
            vision.placeholder if vision else "",
            self._encoder,
            video.placeholder if video else "",
        )
        self.thinking = Thinking(checkpoint, self._encoder.encode_inside)
        # As in transformers: a text model's template writes its own BOS, and a processor adds one.
        self._template_needs_start = vision is not None or checkpoint.chat_template is None

    @property
    def supports_tools(self) -> bool:
        return self._template.supports_tools

    @property
    def answer_lead(self) -> str:
        return self._template.answer_lead

    def as_text(self, text: str) -> str:
        """For a raw prompt in which no control token is one."""
        return self._encoder.protect(checked_text(text, "The text"))

    def encode_answer(self, text: str, param: str) -> list[int]:
        """The tokens of a text that follows a prompt."""
        if self._encoder.surely_exceeds(text, self.context):
            raise ContextLengthError(f"One of the {param} is longer than the context. Shorten it.", param)
        return self._encoder.encode_inside(self._encoder.protect(text, from_model=True))

    def clear_caches(self) -> None:
        self.pictures.clear()
        if self.clips:
            self.clips.reader.clear()

    def build(
        self,
        prompt: object,
        images: object = None,
        *,
        videos: object = None,
        frames: FrameSampling = FrameSampling(),  # noqa: B008
        raw: bool = False,
        max_image_tokens: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        add_end: bool = False,
    ) -> Prompt:
        """Raises `InputError` for anything that the model cannot be asked.

        `add_end` appends the tokens with which the tokenizer ends a whole text, if any.
        """
        if raw and _is_tokens(prompt) and not (images or videos or tools):
            if len(prompt) > self.context:
                raise self._too_long(f"{len(prompt):,} tokens", with_images=False)
            return assemble(self._vision, list(prompt), [])
        sources = _as_list(snapshot(images, self._limits) if _is_iterator(images) else images)
        films = _as_clips(snapshot(videos, self._limits) if _is_iterator(videos) else videos)
        options = (
            plain_json(template_options, "template_options", "template_options") if template_options else {}
        )
        if raw:  # which is always continued
            if tools:
                raise InputError("tools need the chat template, so they cannot go with raw=True.", "tools")
            text, parts = checked_text(prompt, "With raw=True, the prompt"), list(map(ImagePart, sources))
            clips = list(map(VideoPart, films))
            self._check_media(len(parts), len(clips))
        else:
            messages = read_messages(prompt, sources, films)
            parts, clips = image_parts(messages), video_parts(messages)
            self._check_media(len(parts), len(clips))
            if continue_final_message:
                _check_continuable(messages[-1])
            # Before the slower work of rendering. Templates may drop the thoughts in an assistant's text.
            given = (part for message in messages if message.role != "assistant" for part in message.parts)
            self._refuse_if_huge("".join(part for part in given if isinstance(part, str)))
            text = self._template.render(
                messages, self._checked_tools(tools), options, continue_final_message
            )
        if options.get(SWITCH) is False:
            text = self.thinking.closed(text)
        if self._vision and self._vision.framed:
            text = text.replace(self._vision.placeholder, self._vision.framed)
        self._refuse_if_huge(text)
        groups: dict[int, Group] = {}
        if clips:
            text, groups = self._write_clips(text, clips, frames, len(parts))
        ids = self._encoder.encode(text, add_start=raw or self._template_needs_start)
        ids += self._encoder.end_ids * add_end
        if not ids:
            raise InputError(
                "The prompt is empty, and this model has no start token. Give some text.", "prompt"
            )

        placed: list[MediaItem] = []
        if self._vision is not None:
            ids, placed = self._expand(self._vision, ids, parts, groups, max_image_tokens)
        if len(ids) > self.context:
            raise self._too_long(f"{len(ids):,} tokens", with_images=bool(placed))
        return assemble(self._vision, ids, placed)

    def _write_clips(
        self, text: str, clips: list[VideoPart], frames: FrameSampling, images: int
    ) -> tuple[str, dict[int, Group]]:
        """The text with each clip's written out, and the groups of frames by their image token's number."""
        vision = self._vision
        assert vision and vision.video and self.clips
        pieces = text.split(vision.video.placeholder)
        if len(pieces) != len(clips) + 1:
            raise InputError(
                f"The prompt has {len(pieces) - 1} video placeholder(s) for {len(clips)} video(s). "
                f"Write {vision.video.placeholder} once for each video.",
                "videos",
            )

        def length(plan: ClipPlan) -> int:
            written = len(self._encoder.encode(plan.text, add_start=False)) - len(plan.plans)
            return written + sum(_length(vision, each) for each in plan.plans)

        encoded = [self._encoder.encode(piece, add_start=False) for piece in pieces]
        least_image = _length(vision, vision.plan(64, 64, LOW_DETAIL_TOKENS, images))
        room = prompt_room(self.context) - sum(map(len, encoded)) - images * least_image
        groups: dict[int, Group] = {}
        text, slot = pieces[0], 0
        for at, (written, items) in enumerate(self.clips.read(clips, frames, room, length)):
            slot += encoded[at].count(vision.image_token_id)
            groups.update(enumerate(items, slot))
            text, slot = text + written + pieces[at + 1], slot + len(items)
        return text, groups

    def _expand(
        self,
        vision: Vision,
        ids: list[int],
        parts: list[ImagePart],
        groups: dict[int, Group],
        max_image_tokens: int | None,
    ) -> tuple[list[int], list[MediaItem]]:
        slots = [at for at, token in enumerate(ids) if token == vision.image_token_id]
        if len(slots) - len(groups) != len(parts):
            raise InputError(
                f"The prompt has {len(slots) - len(groups)} image placeholder(s) for {len(parts)} image(s). "
                f"Write {vision.placeholder} once for each image.",
                "images",
            )
        if not slots:
            return ids, []
        pictures = self._read_all([part.source for part in parts]) if parts else []
        caps = [tightest(part.max_tokens, max_image_tokens) for part in parts]
        others = len(ids) - len(slots) + sum(_length(vision, plan) for _, plan in groups.values())
        plans = fit_images(vision, [p.size for p in pictures], caps, others, self.context)
        stills = zip(pictures, plans, strict=True)

        expanded, placed = ids[: slots[0]], []
        for number, (slot, end) in enumerate(zip(slots, [*slots[1:], len(ids)], strict=True)):
            picture, plan = groups.get(number) or next(stills)
            placed.append(place_image(vision, picture, plan, expanded))
            expanded += ids[slot + 1 : end]
        return expanded, placed

    def _read_all(self, sources: list[Any]) -> list[Picture]:
        def read(source: Any) -> Picture:
            return self.pictures.read(source() if callable(source) else source)

        # The same open file or lazy PIL image, given twice, must not be read by two threads.
        distinct = {id(source): source for source in sources}
        if len(distinct) == 1:
            return [read(sources[0])] * len(sources)
        with ThreadPoolExecutor(min(len(distinct), os.cpu_count() or 1, _MAX_DECODING_THREADS)) as pool:
            pictures = dict(zip(distinct, pool.map(read, distinct.values()), strict=True))
        return [pictures[id(source)] for source in sources]

    def _check_media(self, images: int, clips: int) -> None:
        vision = self._vision
        if clips and not (vision and vision.video):
            raise InputError(
                f"{self._name} was not trained on video. Send frames as images, or load a model that was, "
                "such as Qwen3-VL or SmolVLM2.",
                "videos",
            )
        if clips and vision and vision.video and not vision.video.follows_settings(vision.pixels):
            raise InputError(
                f"The video settings of {self._name} turn resizing off, or normalize frames unlike pictures, "
                "which is not supported. Copy its base model's video_preprocessor_config.json there.",
                "videos",
            )
        if images and self._vision is None:
            raise InputError(
                f"{self._name} reads only text. Load a vision-language model for images.", "images"
            )
        if images + clips > self._limits.max_images:
            counted = f"{images + clips} images{' and videos' if clips else ''}"
            raise LimitError(
                f"The request has {counted}, and Limits.max_images allows {self._limits.max_images}.",
                "images",
            )

    def _checked_tools(self, tools: object) -> list[Any] | None:
        if tools is None:
            return None
        plain = plain_json(tools, "tools", "tools")
        if not isinstance(plain, list) or not all(isinstance(tool, dict) for tool in plain):
            raise InputError("tools must be a list of function definitions, each a dict.", "tools")
        if plain and not self.supports_tools:
            raise InputError(
                f"The chat template of {self._name} has no place for tools. "
                "Leave them out, or load a model that was trained to call tools.",
                "tools",
            )
        return plain

    def _refuse_if_huge(self, text: str) -> None:
        if self._encoder.surely_exceeds(text, self.context):
            raise self._too_long(f"{len(text):,} characters", with_images=False)

    def _too_long(self, size: str, *, with_images: bool) -> InputError:
        return ContextLengthError(
            f"The prompt has {size}{' with its images at their smallest' if with_images else ''}, "
            f"and the context holds {self.context:,} tokens. "
            f"Shorten it{', send fewer images' if with_images else ''}, "
            "or load the model with a larger context.",
            "prompt",
        )


def _check_continuable(last: Message) -> None:
    if last.role != "assistant" or last.tool_calls or not (last.parts and isinstance(last.parts[-1], str)):
        raise InputError(
            "continue_final_message needs a list of messages that ends in an assistant's text.",
            "continue_final_message",
        )


def _length(vision: Vision, plan: ImagePlan) -> int:
    return sum(repeats for _, repeats in vision.expand(plan))


def _as_clips(videos: object) -> list[Any]:
    """A list of PIL images or arrays is one clip's frames, and any other list holds clips."""
    if not isinstance(videos, list | tuple):
        return [] if videos is None else [videos]
    if any(source is None for source in videos):
        raise InputError("videos holds None. Give a path, URL, bytes or list of frames for each.", "videos")
    return [videos] if any(map(is_frame, videos)) else list(videos)


def _is_tokens(prompt: object) -> TypeGuard[list[int]]:
    return (
        isinstance(prompt, list) and bool(prompt) and all(type(x) is int and 0 <= x < 2**31 for x in prompt)
    )


def _is_iterator(images: object) -> bool:
    return isinstance(images, Iterator) and not hasattr(images, "read")  # files iterate too


def _as_list(images: object) -> list[Any]:
    if images is None:
        return []
    sources = list(images) if isinstance(images, list | tuple) else [images]
    if any(source is None for source in sources):
        raise InputError("images holds None. Give a path, URL, bytes or PIL image for each.", "images")
    return sources
