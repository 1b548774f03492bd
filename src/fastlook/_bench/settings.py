"""What one benchmark run measures. Mistakes are refused here, before anything slow has begun."""

import re
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from fastlook._bench.presets import PRESETS
from fastlook._bench.speech_presets import SPEECH_PRESETS
from fastlook._engine.options import CHECKPOINT_PARTS, flag_name
from fastlook._errors import InputError

RESULT_FORMAT = 1
PEERS = ("transformers", "transformers-eager")


class Load(NamedTuple):
    size: tuple[int, int]  # of each request's picture
    tokens: int
    clients: int
    requests: int


_PHOTO = 1024, 768
LOADS = {
    "single": Load(_PHOTO, 256, 1, 5),
    "phone": Load((4032, 3024), 8, 1, 3),
    "c8": Load(_PHOTO, 128, 8, 32),
    "c32": Load(_PHOTO, 128, 32, 96),
    "c128": Load(_PHOTO, 128, 128, 256),
    "pages": Load((1240, 1754), 1024, 128, 128),  # A4 at 150 dpi
}
_WITH_LOADS = ("preset", "loading", "from_disk", "profile", "loads", "url", "api_key", "adapters")


@dataclass(frozen=True, kw_only=True)
class Settings:
    preset: str | None = None
    loading: dict[str, Any] = field(default_factory=dict)  # keyword arguments of `fastlook.load`
    runs: int = 3
    max_tokens: int = 256
    sampled: bool = False
    schema: bool = False
    http: bool = False
    video: bool = False
    requests: int | None = None
    pages: int | None = None
    labels: int | None = None
    adapters: int | None = None
    from_disk: Path | None = None
    peer: str | None = None
    profile: Path | None = None
    loads: tuple[str, ...] = ()
    url: str | None = None
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, known in (("preset", (*PRESETS, *SPEECH_PRESETS)), ("peer", PEERS)):
            if (value := getattr(self, name)) not in (None, *known):
                raise InputError(f"There is no {name} {value!r}. These exist: {', '.join(known)}.", name)
        for name, least in (
            ("runs", 1),
            ("max_tokens", 2),
            ("requests", 1),
            ("pages", 1),
            ("labels", 2),
            ("adapters", 1),
        ):
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{flag_name(name)} must be at least {least}, not {value}.", name)
        for name in ("model", *CHECKPOINT_PARTS):
            if self.preset and name in self.loading:
                raise InputError(f"{flag_name(name)} cannot go with --preset, which is a whole model.", name)
        for name in ("schema", "http", "requests", "pages", "labels", "adapters", "from_disk", "video"):
            if self.preset in SPEECH_PRESETS and getattr(self, name):
                raise InputError(f"{flag_name(name)} does not apply to a speech preset.", name)
        if self.preset in SPEECH_PRESETS and self.loading.keys() & {"draft", "speculate"}:
            raise InputError("Drafts do not apply to a speech preset.", "draft")
        for name in ("sampled", "schema", "http", "requests", "pages", "labels", "adapters", "profile"):
            if self.video and getattr(self, name):
                raise InputError(f"{flag_name(name)} cannot go with --video, which times first tokens.", name)
        if self.from_disk and not self.preset:
            raise InputError("--from-disk needs --preset. A --model is always read from disk.", "from_disk")
        if self.profile and not self.profile.parent.is_dir():
            raise InputError(f"--profile: there is no folder {self.profile.parent}.", "profile")
        for name, packages in (
            ("schema", ["llguidance"]),
            ("video", ["av"]),
            ("http", ["fastapi", "uvicorn"]),
        ):
            if getattr(self, name) and (missing := [each for each in packages if find_spec(each) is None]):
                raise InputError(f"{flag_name(name)} needs a package: pip install {' '.join(missing)}", name)
        self._check_loads()

    def _check_loads(self) -> None:
        if unknown := [name for name in self.loads if name not in LOADS]:
            raise InputError(f"There is no load {unknown[0]!r}. These exist: {', '.join(LOADS)}.", "load")
        if self.api_key is not None and not (self.url and re.fullmatch(r"[!-~]+", self.api_key)):
            raise InputError("--api-key goes with --url, and must be ASCII with no spaces.", "api_key")
        if self.url is not None:
            if not self.loads:
                raise InputError("--url needs a --load, such as single.", "url")
            if not re.fullmatch(r"https?://[^/?#@\s]+(/[^?#\s]*)?", self.url):
                raise InputError("--url must be like http://localhost:8000/v1.", "url")
            local = [name for name in ("preset", "profile", "adapters") if getattr(self, name)]
            if local := local + [name for name in self.loading if name != "model"]:
                raise InputError(f"{flag_name(local[0])} cannot go with --url, which loads no model.", "url")
        if not self.loads:
            return
        if self.preset in SPEECH_PRESETS:
            raise InputError("--load does not apply to a speech preset.", "load")
        for each in fields(self):
            if each.name not in _WITH_LOADS and getattr(self, each.name) != each.default:
                raise InputError(
                    f"{flag_name(each.name)} cannot go with --load, which sets its own requests.", each.name
                )

    @property
    def draws_weights(self) -> bool:
        return self.preset is not None and not self.from_disk
