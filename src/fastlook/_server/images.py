"""Turn the image strings of a request into bytes. A client's string never reaches the model."""

import time
from collections.abc import Sequence

from fastlook._errors import InputError, LimitError
from fastlook._limits import Limits
from fastlook._media.encoded import decode_data_url
from fastlook._server.fetcher import ImageFetcher
from fastlook._server.protocol.completion import ImageLink

_DATA_URL = "a data URL ('data:image/jpeg;base64,...')"
_FETCH_BUDGET_S = 60  # no fetch starts after this long, however many URLs a request has


class ImageLoader:
    def __init__(self, limits: Limits, fetcher: ImageFetcher | None, max_fetched_bytes: int) -> None:
        self._limits = limits
        self._fetcher = fetcher
        self._max_fetched_bytes = max_fetched_bytes

    async def load(self, links: Sequence[ImageLink]) -> list[bytes]:
        if len(links) > self._limits.max_images:
            raise LimitError(
                f"The request has {len(links)} images, and max_images is {self._limits.max_images}.",
                "messages",
            )
        images = []
        room, deadline = self._max_fetched_bytes, time.monotonic() + _FETCH_BUDGET_S
        for link in links:
            try:
                if link.url[:5].lower() == "data:":
                    images.append(decode_data_url(link.url))
                else:
                    images.append(await self._fetch(link.url, room, deadline))
                    room -= len(images[-1])
            except InputError as error:
                raise type(error)(f"{link.param}: {error}", link.param) from None
        return images

    async def _fetch(self, url: str, room: int, deadline: float) -> bytes:
        if not url[:8].lower().startswith(("http://", "https://")):
            raise InputError(f"The server reads no files. Send the image as {_DATA_URL}.")
        if self._fetcher is None:
            raise InputError(
                f"Fetching images is off. Send {_DATA_URL}, or start the server with --allow-image-urls."
            )
        if time.monotonic() > deadline:
            raise InputError(f"The request's image URLs took more than {_FETCH_BUDGET_S} s in all.")
        return await self._fetcher.fetch(url, min(room, self._limits.max_image_bytes))
