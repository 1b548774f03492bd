"""What the server allows, and what it assumes where a request is silent. Imported by `--help`."""

from dataclasses import dataclass, field

from fastlook._engine.options import Options


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    allow_origins: tuple[str, ...] = ()  # web origins besides the server's own; "*" is any
    allow_hosts: tuple[str, ...] = ()  # names besides localhost that reach a keyless server; "*" is any
    allow_image_urls: bool = False
    served_name: str | None = None
    defaults: Options = field(default_factory=Options)
    max_queue: int | None = None  # answers being read, waiting or running
    max_queue_bytes: int = 2 * 2**30  # half for bodies, and half for decoded pictures
    max_body_bytes: int = 128 * 2**20  # also the most that one request's image URLs may bring
    body_timeout_s: float = 60  # the longest silence while a body arrives
    send_timeout_s: float = 60  # the longest that a client may read nothing of what was sent
