"""A request's pictures and files, as decoded pages. A client's string never reaches the model."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from PIL import Image

from fastlook._errors import InputError, LimitError
from fastlook._media.cache import PictureReader
from fastlook._media.document import Document
from fastlook._media.picture import Picture
from fastlook._media.reader import open_document
from fastlook._media.video.clip import Clip
from fastlook._server.admission import Budget
from fastlook._server.connection import run_together
from fastlook._server.errors import ApiError
from fastlook._server.fetcher import ImageFetcher
from fastlook._server.protocol.body import Body
from fastlook._server.protocol.completion import Attachment, PixelBounds

if TYPE_CHECKING:
    from fastlook import Model

T = TypeVar("T")
# Puts each file's pages and the clips in a request. What it returns builds the prompt, and so decodes them.
Place = Callable[[list[list[Picture]], list[Clip]], Callable[[], object]]

_DATA_URL = "a data URL ('data:image/jpeg;base64,...')"
_FETCH_BUDGET_S = 60  # no fetch starts after this long, however many URLs a request has
_MOST_FETCHING = 32  # requests
_MOST_DECODING = 8  # pictures
_MOST_WITH_CLIPS = 3  # requests that are being fetched and decoded; each uses every core


class Pages(NamedTuple):
    images: list[Any]  # `Picture`s, which only the library's insides take
    hand_over: Callable[[int], None]  # lets go of them, given the bytes that the engine holds in their place


class AttachmentLoader:
    """Decodes each picture once, however many answers are asked for, and says which part is at fault."""

    def __init__(
        self, model: "Model", pixels: Budget, fetcher: ImageFetcher | None, most_fetched_bytes: int
    ) -> None:
        self._model = model
        self._reader = PictureReader(model.limits)
        self._pixels = pixels
        self._fetcher = fetcher
        self._most_fetched_bytes = most_fetched_bytes
        self._fetching = asyncio.Semaphore(_MOST_FETCHING)
        self._threads_each = min(os.cpu_count() or 1, _MOST_DECODING)
        self._pool = ThreadPoolExecutor(self._threads_each + 1, "fastlook-decode")  # one is left for others
        self._clip_turns = asyncio.Semaphore(_MOST_WITH_CLIPS)
        self._clip_pool = ThreadPoolExecutor(_MOST_WITH_CLIPS, "fastlook-clips")

    @asynccontextmanager
    async def pages(
        self, attachments: Sequence[Attachment], body: Body, bounds: PixelBounds | None, place: Place
    ) -> AsyncIterator[Pages]:
        """The pictures, which like the clips' frames count against the budget until the block ends."""
        if not attachments:
            yield Pages([], lambda _: None)
            return
        films = [each for each in attachments if each.is_video]
        if films and not self._model.supports_video:
            problem = f"{self._model.name} was not trained on video. Send frames as images."
            raise _refusal(films[0], 400, problem, "video_not_supported")
        if not self._model.supports_images:
            problem = f"{self._model.name} reads only text. Serve a vision-language model for images."
            raise _refusal(attachments[0], 400, problem, "images_not_supported")
        counts = dict.fromkeys(attachments, 1)
        self._check_count(counts)
        threads = asyncio.Semaphore(self._threads_each)

        def read(each: Attachment) -> bytes:
            return fetched.pop(each) if each in fetched else body.file(each.url)

        def open_clip(each: Attachment) -> Clip:
            clips = self._model._prompts.clips
            assert clips
            with _blaming(each, "invalid_video"):
                return clips.reader.open(read(each))

        async def load(each: Attachment) -> list[Picture]:
            async with threads:
                with _blaming(each, "invalid_image"):
                    async with self._room(ticket) as keep:
                        document, only = await self._decode(self._open, partial(read, each), bounds)
                        pages = [keep(only)] if only else []
                    counts[each] = document.pages
                    self._check_count(counts)
                    while len(pages) < document.pages:
                        async with self._room(ticket) as keep:
                            pages.append(
                                keep(await self._decode(self._page, document, len(pages) + 1, bounds))
                            )
                    return pages

        async with AsyncExitStack() as turn:
            if films:  # before it has a ticket, which others might wait behind
                await turn.enter_async_context(self._clip_turns)
            with self._pixels.ticket() as ticket:
                fetched = await self._fetch_all(attachments, ticket)
                files = await run_together(load(each) for each in attachments if not each.is_video)
                run, clips = partial(asyncio.get_running_loop().run_in_executor, self._clip_pool), []
                for each in films:
                    await self._pixels.take(ticket, 0)  # waits while the budget is spent
                    clips.append(await run(open_clip, each))
                build_prompt = place(files, clips)
                if clips:
                    await run(build_prompt)
                    self._pixels.correct(ticket, sum(clip.kept.pixels.nbytes for clip in clips if clip.kept))
                await turn.aclose()
                images = [page for pages in files for page in pages]
                del files, build_prompt

                def hand_over(held: int) -> None:
                    images.clear()
                    self._pixels.set(ticket, held)

                yield Pages(images, hand_over)

    def _open(self, read: Callable[[], bytes], bounds: PixelBounds | None) -> tuple[Document, Picture | None]:
        """The file, and its picture if it has just one."""
        file = read()
        document = open_document(file, self._model.limits)
        return document, self._within(self._reader.read(file), bounds) if document.pages == 1 else None

    def _page(self, document: Document, number: int, bounds: PixelBounds | None) -> Picture:
        return self._within(self._reader.read(document.read(number)), bounds)

    def _within(self, picture: Picture, bounds: PixelBounds | None) -> Picture:
        """The rounding is that of Qwen's processors."""
        if bounds is None:
            return picture
        step, area = bounds.step, math.prod(picture.size)
        rounded = math.prod(round(side / step) * step for side in picture.size)
        if bounds.most and rounded > bounds.most:
            cells = [math.floor(side / math.sqrt(area / bounds.most) / step) for side in picture.size]
        elif bounds.least and rounded < bounds.least:
            cells = [math.ceil(side * math.sqrt(bounds.least / area) / step) for side in picture.size]
        else:
            return picture
        width, height = (max(count, 1) * step for count in cells)
        return self._reader.read(
            Image.fromarray(picture.pixels).resize((width, height), Image.Resampling.BICUBIC)
        )

    async def _decode(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._pool, work, *arguments)

    @asynccontextmanager
    async def _room(self, ticket: int) -> AsyncIterator[Callable[[Picture], Picture]]:
        """A picture's size is known only once it is decoded, so a guess is held until then."""

        def keep(picture: Picture) -> Picture:
            self._pixels.correct(ticket, picture.pixels.nbytes)
            return picture

        guess = self._pixels.capacity // _MOST_DECODING
        await self._pixels.take(ticket, guess)
        yield keep
        self._pixels.correct(ticket, -guess)

    def _check_count(self, counts: Mapping[Attachment, int]) -> None:
        most = self._model.limits.max_images
        if (total := sum(counts.values())) > most:
            longest = max(reversed(list(counts)), key=counts.__getitem__)
            pages = f"This file has {counts[longest]:,} pages. " if counts[longest] > 1 else ""
            problem = f"{pages}The request has {total:,} pictures and pages, and max_images is {most}."
            raise _refusal(longest, 413, f"{problem} Send fewer at a time.", "too_many_images")

    async def _fetch_all(self, attachments: Sequence[Attachment], ticket: int) -> dict[Attachment, bytes]:
        links = [each for each in attachments if each.url[:5].lower() != "data:"]
        fetched: dict[Attachment, bytes] = {}
        for link in links:
            if not link.url[:8].lower().startswith(("http://", "https://")):
                problem = f"The server reads no files. Send the file as {_DATA_URL}."
                raise _refusal(link, 400, problem, "invalid_image_url")
        if not links:
            return fetched
        if self._fetcher is None:
            problem = (
                f"Fetching images is off. Send {_DATA_URL}, or start the server with --allow-image-urls."
            )
            raise _refusal(links[0], 400, problem, "image_urls_disabled")
        async with self._fetching:
            room, spent, limits = self._most_fetched_bytes, 0.0, self._model.limits
            for link in links:
                await self._pixels.take(ticket, 0)  # waits while the budget is spent
                with _blaming(link, "invalid_image_url"):
                    if spent > _FETCH_BUDGET_S:
                        raise InputError(
                            f"The request's image URLs took more than {_FETCH_BUDGET_S} s in all."
                        )
                    began, most = (
                        time.monotonic(),
                        min(room, limits.max_video_bytes if link.is_video else limits.max_image_bytes),
                    )
                    fetched[link] = await self._fetcher.fetch(link.url, most)
                room, spent = room - len(fetched[link]), spent + time.monotonic() - began
                self._pixels.correct(ticket, len(fetched[link]))
        return fetched


@contextmanager
def _blaming(attachment: Attachment, code: str) -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise _refusal(
            attachment, 413, str(error), "video_too_large" if attachment.is_video else "image_too_large"
        ) from None
    except InputError as error:
        raise _refusal(attachment, 400, str(error), code) from None


def _refusal(attachment: Attachment, status: int, problem: str, code: str) -> ApiError:
    return ApiError(status, f"{attachment.param}: {problem}", param=attachment.param, code=code)
