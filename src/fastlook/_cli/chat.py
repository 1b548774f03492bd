"""`fastlook chat`: a conversation of several turns."""

import contextlib
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import fastlook
from fastlook._cli.ask import print_reply
from fastlook._cli.flags import with_generate_flags, with_load_flags
from fastlook._cli.terminal import print_error, print_note
from fastlook._engine.options import Options
from fastlook._errors import FastlookError, InputError

_HELP = "/image PATH or /video PATH adds to your next message, /clear starts again, /exit or Ctrl-D leaves."


@with_load_flags
@with_generate_flags
def chat(*, loading: dict[str, Any], options: Options) -> None:
    """Talk with a model over several turns. /image PATH adds an image, and /video PATH a clip."""
    if options.get("raw"):
        raise InputError("--raw leaves out the chat template, which a chat needs. Use `fastlook ask`.", "raw")
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    with fastlook.load(**loading) as model:
        conversation = Conversation(model, options)
        if interactive:
            print_note(f"{model.name}: {_HELP}")
        failed = False
        while (line := _next_line(interactive)) not in (None, "/exit", "/quit"):
            try:
                if line:
                    conversation.take(line)
            except FastlookError as error:
                print_error(error)
                failed = True
            except KeyboardInterrupt:
                print_note("Stopped.")
    if failed and not interactive:  # a script has no other way to know
        sys.exit(1)


class Conversation:
    """The turns so far. A line that fails changes nothing."""

    def __init__(self, model: "fastlook.Model", options: Options) -> None:
        self._model = model
        self._options = options
        self._messages: list[dict[str, Any]] = []
        self._waiting: list[dict[str, Any]] = []  # parts of the next message

    def take(self, line: str) -> None:
        word = line.split()[0]
        if word == "/image":
            self._add_image(line.removeprefix(word).strip())
        elif word == "/video":
            self._add_video(line.removeprefix(word).strip())
        elif line == "/clear":
            self._messages, self._waiting = [], []
            print_note("Cleared.")
        elif line == "/help":
            print_note(_HELP)
        elif word.startswith("/") and word[1:].isalpha():
            raise InputError(f"{line} is not a command. {_HELP}")
        else:
            self._answer(line)

    def _add_image(self, typed: str) -> None:
        if not typed:
            raise InputError("/image needs a path or a URL, as in /image photo.jpg.")
        if not self._model.supports_images:
            raise InputError(f"{self._model.name} reads only text. Choose a vision model with --model.")
        source = _unquote(typed)
        image = fastlook.read_image(source, limits=self._model.limits)
        self._waiting.append({"type": "image", "image": image})
        print_note(f"Added {source} ({image.width}x{image.height}) to your next message.")

    def _add_video(self, typed: str) -> None:
        from fastlook._media.video.reader import open_clip

        if not typed:
            raise InputError("/video needs a path or a URL, as in /video clip.mp4.")
        if not self._model.supports_video:
            raise InputError(f"{self._model.name} was not trained on video. Choose another with --model.")
        clip = open_clip(source := _unquote(typed), self._model.limits)
        self._waiting.append({"type": "video", "video": clip})
        print_note(f"Added {source} ({clip.timeline.seconds:.1f} s) to your next message.")

    def _answer(self, text: str) -> None:
        turns = [
            *self._messages,
            {"role": "user", "content": [*self._waiting, {"type": "text", "text": text}]},
        ]
        pieces: list[fastlook.Piece] = []
        # After Ctrl-C what was shown stays in the conversation, so that the next turn can refer to it.
        with self._model.stream(turns, **self._options) as stream, contextlib.suppress(KeyboardInterrupt):
            print_reply(stream, self._options, pieces.append)
        reply = {"role": "assistant", "content": "".join(p for p in pieces if not p.is_reasoning)}
        if thoughts := "".join(p for p in pieces if p.is_reasoning):
            reply["reasoning_content"] = thoughts
        self._messages = [*turns, reply]
        self._waiting = []


def _next_line(interactive: bool) -> str | None:
    """None at the end of the input."""
    try:
        return input("> " if interactive else "").strip()
    except EOFError:
        if interactive:
            print()
        return None
    except UnicodeDecodeError as error:
        print_error(f"That line is not {error.encoding} text.")
        return ""
    except KeyboardInterrupt:
        if not interactive:
            raise
        print_note("(/exit or Ctrl-D leaves)")
        return ""


def _unquote(typed: str) -> str:
    """A path as typed, or as a terminal quotes and escapes one that is dropped on it."""
    readings = [typed]
    if len(typed) > 1 and typed[0] == typed[-1] and typed[0] in "'\"":
        readings.append(typed[1:-1])
    with contextlib.suppress(ValueError):  # an apostrophe is not an open quote
        if len(words := shlex.split(typed)) == 1:
            readings.append(words[0])
    for reading in readings:
        with contextlib.suppress(RuntimeError):  # ~name of no user
            if os.path.lexists(path := Path(reading).expanduser()):
                return str(path)
    return readings[min(1, len(readings) - 1)] if typed[0] in "'\"" else typed
