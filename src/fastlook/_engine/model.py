"""The public Model."""

import gc
import time
import weakref
from collections import abc
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Self, Unpack, cast

import numpy as np
import torch

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._engine import scoring
from fastlook._engine.adapters import adapter_number
from fastlook._engine.answer import Answer, Stats
from fastlook._engine.builder import build_engine, explaining_memory
from fastlook._engine.config import EngineConfig
from fastlook._engine.embedding import Embedder, is_conversation
from fastlook._engine.failures import out_of_memory
from fastlook._engine.many import outcomes_in_order
from fastlook._engine.options import Options
from fastlook._engine.reply import plan_reply
from fastlook._engine.request import Outcome, Request
from fastlook._engine.settings import Settings, read_settings
from fastlook._engine.streams import Action, AsyncStream, Send, Start, Stream, final_answer
from fastlook._engine.worker import Worker
from fastlook._errors import FastlookError, GenerationError, InputError
from fastlook._limits import Limits
from fastlook._media.reader import ImageSource, snapshot
from fastlook._prompt.builder import PromptBuilder
from fastlook._prompt.detokenizer import Vocabulary
from fastlook._prompt.grammar import Grammars
from fastlook._prompt.messages import has_video_part
from fastlook._prompt.prompt import Prompt
from fastlook._runtime.memory import release_unused
from fastlook._runtime.runner import Runner
from fastlook._runtime.sampling import Sampling
from fastlook._runtime.sequence import Sequence, Trace

PromptInput = str | abc.Sequence[Mapping[str, Any]]
Images = ImageSource | abc.Sequence[ImageSource] | None
_CLIPS_AT_ONCE = 8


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
        plan = self._scorer.candidates(candidates, _is_prefilled(options))
        return scoring.value_of(
            final_answer(Stream(self._measure(prompt, images, options, plan), waits=True))
        )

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
            items, lambda item: Stream(self._embedding(item, None, given)), self._window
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
        return outcomes_in_order(copies, self._begin, self._window, self._weigh, self._backlog)

    def _weigh(self, request: object) -> int:
        """A request holds its decoded frames while it waits, so few with clips are begun at once."""
        has_clips = isinstance(request, Mapping) and (
            request.get("videos") is not None or has_video_part(request.get("prompt"))
        )
        return max(self._window // _CLIPS_AT_ONCE, 1) if has_clips else 1

    def _snapshot(self, request: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: snapshot(value, self.limits) if name in ("prompt", "images", "videos") else value
            for name, value in request.items()
        }

    def _begin(self, request: Mapping[str, Any]) -> Stream:
        if not isinstance(request, Mapping) or "prompt" not in request:
            raise InputError('Each request is a dict of generate\'s arguments, with a "prompt".', "prompt")
        options = dict(request)
        return Stream(self._starter(options.pop("prompt"), options.pop("images", None), options))

    def _starter(
        self,
        prompt: PromptInput,
        images: Images,
        options: Mapping[str, Any],
        streams: bool = False,
        trace: Trace | None = None,
    ) -> Start:
        if options.get("labels") is not None:
            return self._labelling(prompt, images, options, streams)
        started = time.perf_counter()

        def start(send: Send) -> tuple[Action, Action]:
            self._worker.check_open()
            settings = read_settings(options, self._defaults, self._vocab_size)
            built = self._build(prompt, images, options, settings)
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
            # These hold the model for as long as the stream lives.
            return lambda: self._worker.submit(request), lambda: self._worker.cancel(request)

        return start

    def _labelling(
        self, prompt: PromptInput, images: Images, options: Mapping[str, Any], streams: bool
    ) -> Start:
        others = dict(options)
        plan = self._scorer.labels(others.pop("labels"), _is_prefilled(options))
        start = self._measure(prompt, images, others, plan)
        return lambda send: start(scoring.as_labelled(send, streams))

    def _embedding(self, item: Any, images: Images, options: Mapping[str, Any]) -> Start:
        return self._measure(*self._embedder.prepare(item, images, options), embeds=True)

    def _relevance(self, prompt: PromptInput, images: Images, options: Mapping[str, Any]) -> Start:
        given = {name: value for name, value in options.items() if value is not None}
        return self._measure(prompt, images, {**self._embedder.limits, **given}, self._scorer.relevance)

    def _measure(
        self,
        prompt: Any,
        images: Images,
        options: Mapping[str, Any],
        plan: scoring.Plan,
        embeds: bool = False,
    ) -> Start:
        """Starts a request that writes nothing, and whose outcome holds what `plan` reads."""
        started = time.perf_counter()

        def start(send: Send) -> tuple[Action, Action]:
            self._worker.check_open()
            settings = read_settings(options, {}, self._vocab_size)
            scoring.check_options(options, settings.thinking)
            if self._prompts.thinking.is_possible and not embeds and not _is_prefilled(options):
                settings = read_settings({**options, "thinking": False}, {}, self._vocab_size)
            trunk = Sequence(self._build(prompt, images, options, settings, embeds), Sampling(), 1)
            trunk.adapter = adapter_number(options.get("adapter"), self.adapters)
            self._check_known(max(trunk.prompt.text_ids(), default=0))
            readers = scoring.Measurement(trunk, plan, started, send).readers()

            def cancel() -> None:
                for reader in reversed(readers):
                    self._worker.cancel(reader)

            return lambda: self._worker.submit(*readers), cancel

        return start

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


def _is_prefilled(options: Mapping[str, Any]) -> bool:
    return bool(options.get("raw") or options.get("continue_final_message"))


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
