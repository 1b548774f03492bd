"""The public Model."""

import gc
import time
import weakref
from collections import abc
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack, cast

import numpy as np
import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._engine import measuring, scoring
from fastlook._engine.adapters import adapter_number
from fastlook._engine.answer import Answer, Stats
from fastlook._engine.builder import build_engine, explaining_memory
from fastlook._engine.config import EngineConfig
from fastlook._engine.embedding import Embedder, is_conversation
from fastlook._engine.failures import out_of_memory
from fastlook._engine.held_pictures import HeldPictures
from fastlook._engine.many import outcomes_in_order
from fastlook._engine.options import Options
from fastlook._engine.reply import plan_reply
from fastlook._engine.request import Outcome, Request
from fastlook._engine.settings import Settings, read_settings, whole_number
from fastlook._engine.siblings import Siblings
from fastlook._engine.streams import Action, AsyncStream, Send, Start, Stream, final_answer
from fastlook._engine.worker import Worker
from fastlook._errors import FastlookError, GenerationError, InputError
from fastlook._limits import Limits
from fastlook._media.reader import ImageSource, bytes_in, snapshot
from fastlook._prompt.builder import PromptBuilder
from fastlook._prompt.detokenizer import Vocabulary
from fastlook._prompt.grammar import Grammars
from fastlook._prompt.messages import has_video_part
from fastlook._prompt.prompt import Prompt
from fastlook._runtime.memory import release_unused
from fastlook._runtime.runner import Runner
from fastlook._runtime.sequence import Sequence, Trace

PromptInput = str | abc.Sequence[Mapping[str, Any]]
Images = ImageSource | abc.Sequence[ImageSource] | None
_CLIPS_AT_ONCE = 8
_MOST_ANSWERS = 1024
_WITH_MEDIA = "prompt", "images", "videos"


class BaseModel:
    """An engine on its own thread."""

    def __init__(self, config: EngineConfig, limits: Limits) -> None:
        engine = build_engine(config)
        self.name: str = config.checkpoint.name
        self.context: int = engine.runner.plan.context
        self.device: torch.device = engine.runner.ops.device
        self.dtype: torch.dtype = engine.runner.ops.dtype
        self.limits: Limits = limits
        self.adapters: tuple[str, ...] = tuple(config.adapters or ())
        self.supports_video: bool = bool(config.family.vision and config.family.vision.video)
        with explaining_memory(self.device):
            self._worker = Worker(engine)
        self._stop_worker = weakref.finalize(self, self._worker.close)

    def stats(self) -> Stats:
        return self._worker.stats()

    def close(self) -> None:
        """Fails the requests that are still running, and gives the memory back."""
        self._stop_worker()
        gc.collect()
        release_unused(self.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"<fastlook.{kind} {self.name!r} on {self.device}, {self.dtype}, context {self.context}>"

    @property
    def _runner(self) -> Runner:
        self._worker.check_open()
        assert self._worker.engine
        return self._worker.engine.runner

    def _ready_to_serve(self) -> None:
        """For a process that is ours: pays now for what would stall the first crowd."""
        self._worker.call(lambda engine: engine.runner.capture_graphs()).result()
        gc.freeze()  # otherwise a full collection walks all of torch's objects in the middle of an answer


class Model(BaseModel):
    """A loaded model, made by `fastlook.load`. Any number of threads and tasks may use it at once."""

    def __init__(self, config: EngineConfig, limits: Limits) -> None:
        super().__init__(config, limits)
        checkpoint, family = config.checkpoint, config.family
        self.supports_images: bool = family.vision is not None
        self._vocab_size = family.decoder.vocab_size
        self._defaults = checkpoint.sampling_defaults
        self._token_name = checkpoint.tokenizer.convert_ids_to_tokens
        self._end_tokens = checkpoint.eos_token_ids
        self._window = self._runner.plan.max_running + 16
        self._backlog = 0  # see `outcomes_in_order`
        self._prompts = PromptBuilder(checkpoint, family.vision, limits, self.context)
        # A draft model sizes pictures in its own way.
        is_reread = config.draft not in (None, "ngram") and not config.head
        self._pictures = HeldPictures(None if is_reread else family.vision)
        self._vocabulary = Vocabulary(checkpoint, self._vocab_size)
        self._grammars = Grammars(checkpoint, self._vocab_size, limits)
        self._scorer = scoring.Scorer(
            self._prompts, self._vocabulary.spelled, self._end_tokens, self._vocab_size
        )
        self._embedder = Embedder(checkpoint, self._prompts, family.decoder.hidden_size, self.supports_images)

    @property
    def supports_tools(self) -> bool:
        """Whether the chat template reads `tools=`."""
        return self._prompts.supports_tools

    def generate(self, prompt: PromptInput, images: Images = None, **options: Unpack[Options]) -> Answer:
        """Answers a question, or continues a list of chat messages."""
        return final_answer(Stream(self._starter(prompt, images, options), waits=True))

    def stream(self, prompt: PromptInput, images: Images = None, **options: Unpack[Options]) -> Stream:
        """Like `generate`, but yields the text as it is written."""
        return Stream(self._starter(prompt, images, options, streams=True))

    async def agenerate(
        self, prompt: PromptInput, images: Images = None, **options: Unpack[Options]
    ) -> Answer:
        """`generate` for asyncio. Cancelling the task stops the request."""
        stream = AsyncStream(self._starter(prompt, images, options))
        await anext(stream, None)
        assert stream.answer
        return stream.answer

    def astream(self, prompt: PromptInput, images: Images = None, **options: Unpack[Options]) -> AsyncStream:
        """`stream` for asyncio."""
        return AsyncStream(self._starter(prompt, images, options, streams=True))

    def generate_n(
        self, n: int, prompt: PromptInput, images: Images = None, **options: Unpack[Options]
    ) -> list[Answer]:
        """`n` answers that share one reading of the prompt. Answer i uses `seed + i`."""
        n, seed, siblings = whole_number("n", n, 1, _MOST_ANSWERS), options.get("seed"), Siblings()
        with ExitStack() as stack:
            streams = []
            for index in range(n):
                own = (
                    options if seed is None or not index else {**options, "seed": (int(seed) + index) % 2**64}
                )
                streams.append(
                    stack.enter_context(Stream(self._starter(prompt, images, own, siblings=siblings)))
                )
            return list(map(final_answer, streams))

    def generate_many(self, requests: Iterable[Mapping[str, Any]]) -> list[Answer]:
        """Runs dicts of `generate`'s arguments together. The first error is raised, and stops the rest."""
        return _all_of(self._outcomes(requests), "This was request {}. generate_each goes on past errors.")

    def generate_each(self, requests: Iterable[Mapping[str, Any]]) -> Iterator[Answer | FastlookError]:
        """The lazy `generate_many`: yields an answer or an error for each request, in order."""
        return self._outcomes(requests)

    def score(
        self,
        prompt: PromptInput,
        images: Images = None,
        *,
        candidates: abc.Sequence[str],
        **options: Unpack[Options],
    ) -> list[float]:
        """For each candidate, the log-probability that the answer begins with it."""
        start = measuring.scores(self, prompt, images, options, candidates)
        return scoring.value_of(final_answer(Stream(start, waits=True)))

    def classify(
        self, prompt: PromptInput, images: Images = None, *, labels: abc.Sequence[str], **options: Any
    ) -> dict[str, float]:
        """Each label's probability as the whole answer, likeliest first. They add up to 1."""
        labels = scoring.checked_texts("labels", labels)
        return cast(dict[str, float], self.generate(prompt, images, labels=labels, **options).labels)

    def embed(
        self,
        inputs: Any,
        *,
        instruction: str | None = None,
        dimensions: int | None = None,
        **options: Unpack[Options],
    ) -> np.ndarray:
        """A float32 vector of a text, a picture, a dict of both or messages. A list gets a row for each."""
        is_one = not isinstance(inputs, list | tuple) or is_conversation(inputs)
        if not (items := [inputs] if is_one else inputs):
            raise InputError("inputs is empty. Give at least one text or picture.", "inputs")
        given = {**options, "instruction": instruction, "dimensions": dimensions}
        outcomes = outcomes_in_order(
            items,
            lambda item: Stream(measuring.embedding(self, item, None, given)),
            self._window,
            is_full=self._pictures.is_full,
        )
        vectors = np.stack([scoring.value_of(each) for each in _all_of(outcomes, "This was input {}.")])
        return vectors[0] if is_one else vectors

    def speak(self, text: str, voice: Any = None, **options: Any) -> tuple[Any, int]:
        """Samples and their rate, from a speech model. docs/speech.md has the options."""
        raise InputError(f"{self.name} cannot speak. Speech needs a Higgs Audio v2 model.", "model")

    def clear_caches(self) -> None:
        """Forgets every image, clip and prefix, and gives back the memory by which the cache has grown."""
        self._prompts.clear_caches()
        with suppress(GenerationError):  # it is closed
            self._worker.call(lambda engine: engine.clear_caches()).result()

    def close(self) -> None:
        """Fails the requests that are still running, and gives the memory back."""
        self._prompts.clear_caches()
        super().close()

    def _outcomes(self, requests: Iterable[Mapping[str, Any]]) -> Generator[Outcome, None, None]:
        if isinstance(requests, str | Mapping) or not isinstance(requests, Iterable):
            raise InputError("requests must be a list of dicts, or any iterable of them.", "requests")
        # They begin later, and by then an iterator may have refilled its dict, its messages and its images.
        copy = dict if isinstance(requests, list | tuple) else self._snapshot
        copies = (copy(request) if isinstance(request, Mapping) else request for request in requests)
        size_of = _bytes_of if copy is not dict else lambda _: 0  # a list's pictures are held anyway
        return outcomes_in_order(
            copies, self._begin, self._window, self._weigh, self._backlog, self._pictures.is_full, size_of
        )

    def _weigh(self, request: object) -> int:
        """A request holds its decoded frames while it waits, so few with clips are begun at once."""
        has_clips = isinstance(request, Mapping) and (
            request.get("videos") is not None or has_video_part(request.get("prompt"))
        )
        return max(self._window // _CLIPS_AT_ONCE, 1) if has_clips else 1

    def _snapshot(self, request: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: snapshot(value, self.limits) if name in _WITH_MEDIA else value
            for name, value in request.items()
        }

    def _begin(self, request: Mapping[str, Any]) -> Stream:
        if not isinstance(request, Mapping) or "prompt" not in request:
            raise InputError('Each request is a dict of generate\'s arguments, with a "prompt".', "prompt")
        options = dict(request)
        return Stream(self._starter(options.pop("prompt"), options.pop("images", None), options))

    def _astream(
        self,
        prompt: PromptInput,
        images: Images,
        options: Mapping[str, Any],
        streams: bool,
        siblings: Siblings,
    ) -> AsyncStream:
        return AsyncStream(self._starter(prompt, images, options, streams, siblings=siblings))

    def _starter(
        self,
        prompt: PromptInput,
        images: Images,
        options: Mapping[str, Any],
        streams: bool = False,
        trace: Trace | None = None,
        siblings: Siblings | None = None,
    ) -> Start:
        if options.get("labels") is not None:
            return measuring.labels(self, prompt, images, options, streams)
        started, shared = time.perf_counter(), siblings or Siblings()

        def start(send: Send) -> tuple[Action, Action]:
            self._worker.check_open()
            settings = read_settings(options, self._defaults, self._vocab_size)
            built = shared.prompt or self._pictures.shrink(self._build(prompt, images, options, settings))
            reply = plan_reply(
                built.token_ids, settings, self._prompts, self._grammars, self._vocabulary, self._end_tokens
            )
            room = self.context + 1 - len(built.token_ids)  # the last token needs no place in the cache
            ends = frozenset(token for token in reply.end_tokens if token < self._vocab_size)
            sequence = Sequence(
                built,
                replace(settings.sampling, end_tokens=ends),
                min(settings.max_tokens or room, room),
                reply.grammar,
                trace,
            )
            sequence.adapter = adapter_number(options.get("adapter"), self.adapters)
            if settings.prompt_logprobs is not None:
                sequence.reading = scoring.prompt_reading(sequence, settings.prompt_logprobs)
            self._check_known(max(built.text_ids(), default=0))
            request = Request(sequence, reply, self._vocabulary, started, send, streams)
            shared.prompt, shared.last, sequence.follows = built, sequence, shared.last
            return partial(self._submit, request), partial(self._cancel, weakref.ref(request))

        return start

    def _submit(self, request: Request) -> None:
        self._worker.submit(request)
        self._pictures.add(request.sequence)

    def _cancel(self, reference: "weakref.ref[Request]") -> None:
        """Through this a stream holds its model, but not the pictures of a finished request."""
        if request := reference():
            self._worker.cancel(request)

    def _build(
        self,
        prompt: PromptInput,
        images: Images,
        options: Mapping[str, Any],
        settings: Settings,
        add_end: bool = False,
    ) -> Prompt:
        try:
            return self._prompts.build(
                prompt,
                images,
                videos=options.get("videos"),
                frames=settings.frames,
                raw=settings.raw,
                max_image_tokens=settings.max_image_tokens,
                tools=options.get("tools"),
                template_options=settings.template_options,
                continue_final_message=settings.continue_final_message,
                add_end=add_end,
            )
        except MemoryError:
            raise out_of_memory("cpu") from None

    def _count_tokens(self, prompt: PromptInput, images: Images, options: Mapping[str, Any]) -> int:
        settings = read_settings(options, self._defaults, self._vocab_size)
        return len(self._build(prompt, images, options, settings).token_ids)

    def _check_known(self, token: int) -> None:
        """Some tokenizers have more tokens than their model, and a kernel would read past its table."""
        if token >= self._vocab_size:
            name = self._token_name(token) or token
            raise InputError(
                f"The prompt has {name!r}, a token of the tokenizer that {self.name} "
                "has no embedding for. Remove it.",
                "prompt",
            )


def _bytes_of(request: object) -> int:
    return bytes_in(list(map(request.get, _WITH_MEDIA))) if isinstance(request, Mapping) else 0


def _all_of(outcomes: Generator[Outcome, None, None], note: str) -> list[Answer]:
    """The first error is raised, with its number in `note`, and stops the rest."""
    answers = []
    with closing(outcomes):
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, FastlookError):
                outcome.add_note(note.format(index))
                raise outcome
            answers.append(outcome)
    return answers


def load_checkpoint(checkpoint: Checkpoint, limits: Limits | None = None, **options: Any) -> Model:
    """`options` are the fields of `EngineConfig`."""
    return Model(EngineConfig(checkpoint, **options), checked_limits(limits))


def checked_limits(limits: Limits | None) -> Limits:
    if not isinstance(limits, Limits | None):
        raise InputError(f"limits must be a fastlook.Limits, not {limits!r}.", "limits")
    return limits or Limits()
