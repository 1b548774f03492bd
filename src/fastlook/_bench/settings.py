"""What one benchmark run measures. Mistakes are refused here, before anything slow has begun."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastlook._bench.presets import PRESETS
from fastlook._bench.speech_presets import SPEECH_PRESETS
from fastlook._engine.options import CHECKPOINT_PARTS, flag_name
from fastlook._errors import InputError

RESULT_FORMAT = 1
PEERS = ("transformers", "transformers-eager")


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
    from_disk: Path | None = None
    peer: str | None = None
    profile: Path | None = None

    def __post_init__(self) -> None:
        for name, known in (("preset", (*PRESETS, *SPEECH_PRESETS)), ("peer", PEERS)):
            if (value := getattr(self, name)) not in (None, *known):
                raise InputError(f"There is no {name} {value!r}. These exist: {', '.join(known)}.", name)
        for name, least in (("runs", 1), ("max_tokens", 2), ("requests", 1), ("pages", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{flag_name(name)} must be at least {least}, not {value}.", name)
        for name in ("model", *CHECKPOINT_PARTS):
            if self.preset and name in self.loading:
                raise InputError(f"{flag_name(name)} cannot go with --preset, which is a whole model.", name)
        for name in ("schema", "http", "requests", "pages", "from_disk", "video"):
            if self.preset in SPEECH_PRESETS and getattr(self, name):
                raise InputError(f"{flag_name(name)} does not apply to a speech preset.", name)
        for name in ("sampled", "schema", "http", "requests", "pages", "profile"):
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

    @property
    def draws_weights(self) -> bool:
        return self.preset is not None and not self.from_disk
