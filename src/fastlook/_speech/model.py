"""The model that `fastlook.load` returns for a speech checkpoint."""

import gc
import math
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Real
from typing import Any, NoReturn, Self, TypedDict, TypeVar, Unpack, cast

import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._engine.answer import Stats
from fastlook._engine.settings import read_settings
from fastlook._errors import FastlookWarning, GenerationError, InputError
from fastlook._limits import Limits
from fastlook._runtime.memory import release_unused
from fastlook._speech.audio_files import Recording, Sound, read_recording
from fastlook._speech.chooser import Draws
from fastlook._speech.codec import Codec
from fastlook._speech.generator import FrameGenerator
from fastlook._speech.prompt import EncodedVoice, SpeechPrompts, check_text

T = TypeVar("T")
Voice = tuple[Recording, str]  # a recording, and the words that are said in it
_CLOSED = "The model is closed. Load it again to use it."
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


class SpeechModel:
    """Any number of threads may use it. Their requests run one at a time, in order of arrival."""

    supports_images = supports_tools = False

    def __init__(
        self, checkpoint: Checkpoint, generator: FrameGenerator, codec: Codec, limits: Limits
    ) -> None:
        self.name: str = checkpoint.name
        self.context: int = generator.context
        self.device: torch.device = generator.ops.device
        self.dtype: torch.dtype = generator.ops.dtype
        self.limits: Limits = limits
        self._books = generator.network.books
        self._defaults = {k: v for k, v in checkpoint.sampling_defaults.items() if k in _SAMPLING}
        self._prompts = SpeechPrompts(checkpoint, self.context)
        self._generator, self._codec = generator, codec
        # One thread does all the device's work, so that kernels and libraries meet one context.
        self._worker = ThreadPoolExecutor(1, "fastlook-speech")
        self._closed = False
        self._unfinished: set[Future[Any]] = set()
        self._tokens_in_use = self._prompt_tokens = self._frames = 0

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

    def stats(self) -> Stats:
        """A frame counts as a token."""
        unfinished = len(self._unfinished)
        return Stats(
            healthy=not self._closed,
            running=min(unfinished, 1),
            waiting=max(unfinished - 1, 0),
            cache_tokens=self.context,
            cache_tokens_in_use=self._tokens_in_use,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=0,
            generated_tokens=self._frames,
            image_cache_hits=0,
            image_cache_misses=0,
            preemptions=0,
        )

    def close(self) -> None:
        """Fails the requests that are still running, and gives the memory back."""
        self._closed = True
        self._worker.shutdown()
        for heavy in ("_generator", "_codec"):
            vars(self).pop(heavy, None)
        gc.collect()
        release_unused(self.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<SpeechModel {self.name!r} on {self.device}, {self.dtype}, context {self.context}>"

    def _refuse_to_write(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            f"{self.name} is a speech model, and writes no text. "
            "Use speak(), `fastlook speak` or /v1/audio/speech.",
            "model",
        )

    generate = stream = agenerate = astream = generate_many = generate_each = _refuse_to_write

    # For the server

    def _encode_voice(self, voice: Voice) -> EncodedVoice:
        if not isinstance(voice, tuple | list) or len(voice) != 2:
            raise InputError('voice is a recording and its words, such as ("me.wav", "Hello.").', "voice")
        check_text("voice", voice[1])
        sound = read_recording(voice[0])
        return EncodedVoice(
            voice[1], self._books.delayed(self._submit(lambda: self._codec.encode(sound)).result())
        )

    def _start_speaking(
        self, text: str, voice: EncodedVoice | None, options: Mapping[str, Any], abandoned: threading.Event
    ) -> Future[tuple[Sound, str | None]]:
        """The sound, and a warning if it was cut short. Bad input raises here, with no wait for a turn."""
        draws, seconds = self._read_options(options)
        prompt = self._prompts.build(text, voice, options.get("scene"))
        length, delay = sum(map(len, prompt)), self._books.count
        if length + delay > self.context:
            raise InputError(
                f"The prompt takes {length:,} tokens, which leaves no room for sound in a context of "
                f"{self.context:,}. Use less text, a shorter recording or a larger context.",
                "text",
            )

        def after_frame() -> None:
            self._frames += 1
            self._tokens_in_use += 1
            if abandoned.is_set() or self._closed:
                raise GenerationError(_CLOSED if self._closed else "The request was abandoned.")

        def work() -> tuple[Sound, str | None]:
            room = self._generator.room_after(prompt)
            wanted = math.ceil(min(seconds * self._codec.rate / self._codec.frame_samples, room)) + delay
            self._prompt_tokens += length
            self._tokens_in_use = length
            frames = self._generator.generate(prompt, draws, wanted, after_frame)
            sound = self._codec.decode(self._books.aligned(frames))
            if wanted <= room or self._books.is_last(frames[-1]):
                return sound, None
            return sound, (
                f"The speech was cut off after {len(sound.samples) / sound.rate:.1f} s, where the context of "
                f"{self.context:,} ends. Speak less text at a time, or load with a larger context."
            )

        return self._submit(work)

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

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        def guarded() -> T:
            if self._closed:
                raise GenerationError(_CLOSED)
            try:
                return work()
            except torch.OutOfMemoryError:
                raise GenerationError(
                    f"{self.device} ran out of memory. Use a shorter recording, or free some."
                ) from None
            finally:
                self._tokens_in_use = 0

        try:
            future = self._worker.submit(guarded)
        except RuntimeError:
            raise GenerationError(_CLOSED) from None
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future
