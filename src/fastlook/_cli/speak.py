"""`fastlook speak`: text in, a sound file out."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from fastlook._cli.flags import with_checkpoint_flags
from fastlook._cli.terminal import print_note
from fastlook._engine.options import take_parts
from fastlook._errors import InputError, writing

if TYPE_CHECKING:
    from fastlook._speech.model import SpeechModel, Voice

DEFAULT_SPEECH_MODEL = "bosonai/higgs-audio-v2-generation-3B-base"


@with_checkpoint_flags
def speak(
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What to say. - reads standard input.")],
    *,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="A .wav, .mp3, .flac, .opus or .pcm file.")
    ],
    voice: Annotated[Path | None, Option(metavar="FILE", help="A recording of the voice to use.")] = None,
    transcript: Annotated[
        str | None, Option(metavar="TEXT", help="The recording's words. Default: the .txt file beside it.")
    ] = None,
    scene: Annotated[str | None, Option(metavar="TEXT", help="Describes the room or the speaker.")] = None,
    max_seconds: Annotated[float | None, Option(metavar="X", help="Stop after this much sound.")] = None,
    temperature: Annotated[float | None, Option(metavar="X", help="Default: the checkpoint's.")] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Sample from the N likeliest codes.")] = None,
    top_p: Annotated[float | None, Option(metavar="X", help="Sample from codes that add up to X.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    redraw_repeats: Annotated[bool, Option(help="Draw a code again if it keeps repeating.")] = True,
    model: Annotated[str, Option(metavar="NAME", help="A hub name or a folder.")] = DEFAULT_SPEECH_MODEL,
    loading: dict[str, Any],
) -> None:
    """Turn text into speech, with Higgs Audio v2."""
    from fastlook._speech.audio_files import MEDIA_TYPES, encode_sound
    from fastlook._speech.prompt import check_text

    # Checked first: a slip should not cost a download and a load.
    text = sys.stdin.read() if text == "-" else text
    check_text("text", text)
    kind = output.suffix.lower().removeprefix(".")
    if kind not in MEDIA_TYPES:
        raise InputError(f"--output must end in .{', .'.join(MEDIA_TYPES)}, not {output.name!r}.", "output")
    if not output.parent.is_dir():
        raise InputError(f"--output: there is no folder {output.parent}.", "output")
    if transcript is not None and voice is None:
        raise InputError("--transcript needs --voice, the recording that it belongs to.", "transcript")
    reference = None if voice is None else read_voice(voice, transcript)
    if voice and output.exists() and output.samefile(voice):
        raise InputError("--output would overwrite the recording of --voice. Choose another.", "output")

    with _load_speaker(model, loading) as speaker:
        sound = speaker.speak(
            text,
            reference,
            scene=scene,
            max_seconds=max_seconds,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            redraw_repeats=redraw_repeats,
        )
    with writing(output):
        output.write_bytes(encode_sound(sound, kind))
    print_note(f"Wrote {len(sound.samples) / sound.rate:.1f} s of speech to {output}")


def read_voice(recording: Path, transcript: str | None = None) -> "Voice":
    from fastlook._speech.audio_files import read_recording

    sound = read_recording(recording)
    if transcript is None:
        beside = recording.with_suffix(".txt")
        try:
            transcript = beside.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError):
            raise InputError(f"Put the words of {recording} in {beside}, as UTF-8.", "voice") from None
    return sound, transcript


def _load_speaker(model: str, loading: dict[str, Any]) -> "SpeechModel":
    """Unlike `fastlook.load`, refuses a text model before its weights are fetched."""
    from fastlook._checkpoint.loader import open_checkpoint
    from fastlook._engine.config import EngineConfig
    from fastlook._limits import Limits
    from fastlook._speech.model import SpeechModel

    checkpoint = open_checkpoint(model, **take_parts(loading))
    return SpeechModel(EngineConfig(checkpoint, **loading), Limits())
