"""Reads recordings, and writes sound in the usual formats."""

import io
import wave
from importlib import import_module
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastlook._errors import InputError, LimitError, LoadError

LONGEST_RECORDING_S = 60
_SHORTEST_RECORDING_S = 0.2
_RATES = range(4000, 384001)
_MOST_CHANNELS = 8
MEDIA_TYPES = {
    "wav": "audio/wav",
    "mp3": "audio/mpeg",
    "flac": "audio/flac",
    "opus": "audio/ogg",
    "pcm": "audio/pcm",
}
_COMPRESSED = {"mp3": ("MP3", "MPEG_LAYER_III"), "flac": ("FLAC", "PCM_16"), "opus": ("OGG", "OPUS")}
_BLOCK = 2**16  # samples given to an encoder at once


class Sound(NamedTuple):
    samples: np.ndarray  # float32 [time], from -1 to 1
    rate: int  # samples a second


Recording = str | PathLike[str] | bytes | tuple[Any, int]


def import_extra(package: str) -> Any:
    try:
        return import_module(package)
    except (ImportError, OSError) as error:
        raise LoadError(f'Speech needs {package} ({error}). Run: pip install "fastlook[speech]"') from error


def read_recording(recording: Recording) -> Sound:
    """A file, its bytes, or samples [time] or [time, channels] with their rate. The result is mono."""
    if isinstance(recording, str | PathLike | bytes):
        samples, rate = _read_file(recording)
    elif isinstance(recording, tuple) and len(recording) == 2:
        samples, rate = _as_samples(recording[0]), recording[1]
    else:
        raise InputError("A recording is a path, a sound file's bytes, or (samples, rate).", "voice")
    _check_size(len(samples), samples.shape[1], rate)
    if not np.isfinite(samples).all():
        raise InputError("The recording has samples that are not finite numbers.", "voice")
    return Sound(samples.mean(1, dtype=np.float32), int(rate))


def _read_file(recording: str | PathLike[str] | bytes) -> tuple[np.ndarray, int]:
    soundfile = import_extra("soundfile")
    label = "The recording" if isinstance(recording, bytes) else f"The recording {str(recording)!r:.200}"
    if not isinstance(recording, bytes) and "\0" in str(recording):
        raise InputError(f"{label} cannot be read: no file has such a name.", "voice")
    try:
        with (
            io.BytesIO(recording) if isinstance(recording, bytes) else Path(recording).open("rb") as file,
            soundfile.SoundFile(file) as sound,
        ):
            _check_size(sound.frames, sound.channels, sound.samplerate)  # before any is decoded
            return sound.read(dtype="float32", always_2d=True), sound.samplerate
    except OSError as error:
        raise InputError(f"{label} cannot be read: {error.strerror}.", "voice") from None
    except soundfile.SoundFileError:
        raise InputError(f"{label} is damaged, or is not WAV, FLAC, MP3 or Ogg.", "voice") from None


def _as_samples(values: Any) -> np.ndarray:
    try:
        samples = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The recording's samples are not an array: {error}", "voice") from None
    if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise InputError(
            "A recording's samples are floats or int16, shaped [time] or [time, channels], "
            f"not {samples.dtype} {list(samples.shape)}.",
            "voice",
        )
    samples = samples / 2**15 if samples.dtype == np.int16 else samples
    return samples if samples.ndim == 2 else samples[:, None]


def _check_size(length: int, channels: int, rate: Any) -> None:
    if not isinstance(rate, Integral) or rate not in _RATES:
        raise InputError(
            f"A recording's rate must be from {_RATES[0]} to {_RATES[-1]}, not {rate!r}.", "voice"
        )
    if not 1 <= channels <= _MOST_CHANNELS:
        raise InputError(
            f"The recording has {channels} channels. Give 1 to {_MOST_CHANNELS}, as [time, channels].",
            "voice",
        )
    seconds = length / int(rate)
    if not _SHORTEST_RECORDING_S <= seconds <= LONGEST_RECORDING_S:
        raise (LimitError if seconds > LONGEST_RECORDING_S else InputError)(
            f"The recording lasts {seconds:.2f} s. "
            f"Give one of {_SHORTEST_RECORDING_S} to {LONGEST_RECORDING_S} s; a sentence or two is enough.",
            "voice",
        )


def encode_sound(sound: Sound, kind: str) -> bytes:
    """`kind` is a key of MEDIA_TYPES. "pcm" is bare 16-bit little-endian samples."""
    pcm = (sound.samples * (2**15 - 1)).round().astype("<i2")
    if kind == "pcm":
        return pcm.tobytes()
    file = io.BytesIO()
    if kind == "wav":
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, sound.rate, len(pcm), "NONE", ""))
            writer.writeframes(pcm.tobytes())
    else:
        container, subtype = _COMPRESSED[kind]
        pcm = pcm if len(pcm) else np.zeros(1, pcm.dtype)  # given nothing, encoders write no header
        with import_extra("soundfile").SoundFile(file, "w", sound.rate, 1, subtype, format=container) as out:
            for start in range(0, len(pcm), _BLOCK):
                out.write(pcm[start : start + _BLOCK])
    return file.getvalue()
