"""What the server allows."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    allow_origins: tuple[str, ...] = ()  # web origins besides the server's own; "*" is any
    allow_hosts: tuple[str, ...] = ()  # names besides localhost that reach a keyless server; "*" is any
    allow_image_urls: bool = False
    max_queue: int = 256  # answers being read, waiting or running
    max_body_bytes: int = 128 * 2**20  # also the most that one request's image URLs may bring
    body_timeout_s: float = 60  # the longest silence while a body arrives
