"""The model that `fastlook.load` returns for a speech checkpoint."""

import math
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from numbers import Real
from typing import Any, NoReturn, TypedDict, Unpack, cast

import numpy as np

from fastlook._engine.builder import explaining_memory
from fastlook._engine.config import EngineConfig
from fastlook._engine.settings import read_settings
from fastlook._errors import FastlookWarning, GenerationError, InputError
from fastlook._limits import Limits
from fastlook._speech.audio_files import Recording, Sound, read_recording
from fastlook._speech.codec import Codec, find_codec
from fastlook._speech.family import speech_family
from fastlook._speech.frames import FrameModel, small_files
from fastlook._speech.prompt import EncodedVoice, SpeechPrompts, check_text
from fastlook._speech.sampler import Draws

Voice = tuple[Recording, str]  # a recording, and the words that are said in it
_SAMPLING = ("temperature", "top_k", "top_p", "seed")


class SpeakOptions(TypedDict, total=False):
    """docs/speech.md describes each. None means the default."""

    scene: str | None
    max_seconds: float | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    redraw_repeats: bool | None


class SpeechModel(FrameModel):
    supports_images = supports_tools = False

    def __init__(self, config: EngineConfig, limits: Limits) -> None:
        checkpoint = config.checkpoint
        # First, so that a missing package or codec is found before gigabytes are downloaded.
        self._codec = Codec(find_codec(small_files(checkpoint)), speech_family(checkpoint).books)
        super().__init__(replace(config, reserved=self._codec.device_bytes), limits)
        with explaining_memory(self.device):
            self._codec.move_to(self.device)
        self._defaults = {k: v for k, v in checkpoint.sampling_defaults.items() if k in _SAMPLING}
        self._prompts = SpeechPrompts(checkpoint, self.context)

    def speak(self, text: str, voice: Voice | None = None, **options: Unpack[SpeakOptions]) -> Sound:
        """Samples and their rate. With no `voice`, the model picks one that suits the text."""
        abandoned = threading.Event()
        try:
            encoded = None if voice is None else self._encode_voice(voice)
            sound, warning = self._start_speaking(text, encoded, options, abandoned).result()
        finally:
            abandoned.set()  # Ctrl-C stops the device too
        if warning:
            warnings.warn(warning, FastlookWarning, stacklevel=2)
        return sound

    def close(self) -> None:
        self._stop_worker()
        vars(self).pop("_codec", None)
        super().close()

    def _refuse_to_write(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            f"{self.name} is a speech model, and writes no text. "
            "Use speak(), `fastlook speak` or /v1/audio/speech.",
            "model",
        )

    generate = stream = agenerate = astream = _refuse_to_write
    generate_n = generate_many = generate_each = _astream = _refuse_to_write
    score = classify = embed = _refuse_to_write

    # For the server

    def _encode_voice(self, voice: Voice) -> EncodedVoice:
        if not isinstance(voice, tuple | list) or len(voice) != 2:
            raise InputError('voice is a recording and its words, such as ("me.wav", "Hello.").', "voice")
        check_text("voice", voice[1])
        sound = read_recording(voice[0])
        return EncodedVoice(
            voice[1], self._books.delayed(self._worker.call(lambda _: self._codec.encode(sound)).result())
        )

    def _start_speaking(
        self, text: str, voice: EncodedVoice | None, options: Mapping[str, Any], abandoned: threading.Event
    ) -> Future[tuple[Sound, str | None]]:
        """The sound, and a warning if it was cut short. Bad input raises here, with no wait for a turn."""
        self._worker.check_open()
        draws, seconds = self._read_options(options)
        prompt = self._prompts.build(text, voice, options.get("scene"))
        length, delay = sum(map(len, prompt)), self._books.count
        if length + delay > self.context:
            raise InputError(
                f"The prompt takes {length:,} tokens, which leaves no room for sound in a context of "
                f"{self.context:,}. Use less text, a shorter recording or a larger context.",
                "text",
            )

        room = self._room_after(prompt)
        wanted = math.ceil(min(seconds * self._codec.rate / self._codec.frame_samples, room)) + delay

        def on_frame() -> None:
            if abandoned.is_set():
                raise GenerationError("The request was abandoned.")

        def finish(frames: np.ndarray) -> tuple[Sound, str | None]:
            sound = self._codec.decode(self._books.aligned(frames))
            if wanted <= room or self._books.is_last(frames[-1]):
                return sound, None
            return sound, (
                f"The speech was cut off after {len(sound.samples) / sound.rate:.1f} s, where the context of "
                f"{self.context:,} ends. Speak less text at a time, or load with a larger context."
            )

        return self._start_frames(prompt, draws, wanted, on_frame, finish=finish)

    def _read_options(self, options: Mapping[str, Any]) -> tuple[Draws, float]:
        known = SpeakOptions.__annotations__
        for name in options.keys() - known.keys():
            raise InputError(f"There is no option {name!r}. The options are {', '.join(known)}.", name)
        given = {name: value for name, value in options.items() if value is not None}
        seconds, redraw = given.get("max_seconds", math.inf), given.get("redraw_repeats", True)
        if isinstance(seconds, bool) or not isinstance(seconds, Real) or not cast(float, seconds) > 0:
            raise InputError(f"max_seconds must be a number above 0, not {seconds!r}.", "max_seconds")
        if not isinstance(redraw, bool):
            raise InputError(f"redraw_repeats must be True or False, not {redraw!r}.", "redraw_repeats")
        asked = {name: given.get(name) for name in _SAMPLING}
        chosen = read_settings(asked, self._defaults, self._books.size).sampling
        draws = Draws(chosen.temperature, chosen.top_k, chosen.top_p, chosen.seed, redraw)
        return draws, min(cast(float, seconds), 1e9)  # a larger int might not fit a float
