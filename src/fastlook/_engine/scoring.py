"""Requests that read a prompt and write nothing: candidates' log-probabilities, and labels' probabilities.

The prompt runs once, as a trunk. Each candidate is a branch of it, and all of them share the next step.
"""

import time
from collections import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np

from fastlook._engine.answer import Answer, Piece, Timings
from fastlook._engine.options import PROMPT_OPTIONS
from fastlook._engine.request import Event
from fastlook._engine.streams import Send
from fastlook._errors import ContextLengthError, FastlookError, GenerationError, InputError, LimitError
from fastlook._prompt.builder import PromptBuilder
from fastlook._runtime.readings import TokenReading
from fastlook._runtime.sequence import Sequence

MOST_CANDIDATES = 1000
_LONGEST_KEPT = 100  # characters
_MOST_HELD_TOKENS = 2**25  # each branch has its own list of the prompt's


@dataclass(frozen=True)
class Measured(Answer):
    """Carries numbers through a stream."""

    value: Any = None


# Given a sequence of the prompt, sets up what to read. Returns its branches, and what makes the result.
Plan = Callable[[Sequence], tuple[list[Sequence], Callable[[], Any]]]


class Reader(NamedTuple):
    """A client of the engine whose sequence ends at its first token."""

    sequence: Sequence
    send: Callable[[object], None]

    def accept(self, token: int, details: object) -> bool:
        return True


class Measurement:
    """Sends one outcome for all of its sequences: the first error, or else the result."""

    def __init__(self, trunk: Sequence, plan: Plan, started: float, send: Send) -> None:
        self._trunk, self._started, self._send = trunk, started, send
        self._branches, self._result = plan(trunk)
        self._left = 1 + len(self._branches)

    def readers(self) -> list[Any]:
        return [Reader(sequence, self._ended) for sequence in (self._trunk, *self._branches)]

    def _ended(self, outcome: object) -> None:
        self._left -= 1
        if isinstance(outcome, FastlookError) and self._left >= 0:
            self._left = -1
            self._send(outcome)
        elif not self._left:
            value, trunk, ms = self._result(), self._trunk, 1e3 * (time.perf_counter() - self._started)
            if np.isnan([*value.values()] if isinstance(value, dict) else value).any():
                self._send(GenerationError("The model's logits are not numbers. Its weights may be damaged."))
                return
            timings = Timings(ms, 0, ms)
            self._send(Measured("", [], trunk.prompt_length, trunk.reused or 0, "stop", timings, value=value))


def value_of(answer: Answer) -> Any:
    assert isinstance(answer, Measured)
    return answer.value


def as_labelled(send: Send, streams: bool) -> Send:
    """Turns labels' probabilities into an ordinary answer, whose text is the likeliest."""

    def relay(event: Event) -> None:
        if isinstance(event, Measured):
            common = {field.name: getattr(event, field.name) for field in fields(Answer)}
            event = Answer(**common | {"text": next(iter(event.value)), "labels": event.value})
            if streams:
                send(Piece(event.text))
        send(event)

    return relay


def checked_texts(name: str, texts: Any) -> list[str]:
    is_list = isinstance(texts, abc.Sequence | np.ndarray) and not isinstance(texts, str) and len(texts)
    if not is_list or not all(isinstance(text, str) and text for text in texts):
        raise InputError(f"{name} must be a list of one or more strings, none empty.", name)
    listed = list(map(str, texts))
    if len(listed) > MOST_CANDIDATES:
        raise LimitError(f"{name} has {len(listed):,} strings. Give at most {MOST_CANDIDATES:,}.", name)
    if any(text.encode(errors="ignore").decode() != text for text in listed):
        raise InputError(f"{name} has half of a surrogate pair. Decode the text as UTF-8.", name)
    return listed


class Scorer:
    """Makes plans. Thread-safe."""

    def __init__(
        self, prompts: PromptBuilder, spelled: Callable[[list[int]], str], ends: Collection[int], size: int
    ) -> None:
        self._prompts, self._spelled, self._vocab_size = prompts, spelled, size
        self._known: dict[str, list[int]] = {}  # labels come again and again
        self._ends = sorted(token for token in ends if token < size)

    def candidates(self, given: object, prefilled: bool) -> Plan:
        """Of their own tokens, after the space with which the template opens an answer."""
        name = "candidates"
        texts, lead = checked_texts(name, given), "" if prefilled else self._prompts.answer_lead

        def plan(trunk: Sequence) -> tuple[list[Sequence], Callable[[], list[float]]]:
            spelled = [self._encode(text if text[0].isspace() else lead + text, name) for text in texts]
            asked = [[[token] for token in tokens] for tokens in spelled]
            branches, read = self._branch(trunk, asked, name)
            return branches, lambda: [sum(value for (value,) in each) for each in read()]

        return plan

    def labels(self, given: object, prefilled: bool) -> Plan:
        """Each one's share of the answers that are a label, perhaps with a full stop, and no more."""
        labels = checked_texts("labels", given)
        bare = [label.strip() for label in labels]
        if not all(bare) or len(taken := set(bare)) < len(bare):
            raise InputError("labels must differ from one another, and hold more than spaces.", "labels")

        def plan(trunk: Sequence) -> tuple[list[Sequence], Callable[[], dict[str, float]]]:
            # A tokenizer joins a space to the word after it, so none comes after one.
            is_open = not self._spelled(trunk.prompt.token_ids[-1:])[-1:].isspace()
            leads = {"", " " * is_open, "" if prefilled else self._prompts.answer_lead}
            stop, owners, asked = self._encode(".", "labels")[0], [], []
            for number, label in enumerate(bare):
                first, rest = label[0], label[1:]
                cases = {first.upper() + rest, first.lower() + rest if rest == rest.lower() else label}
                for lead, text in sorted(product(leads, cases - taken | {label})):
                    places = [[token] for token in self._encode(lead + text, "labels")]
                    endings = [self._ends] if f"{text}." in taken else [[stop, *self._ends], self._ends]
                    owners.append((number, len(places)))
                    asked.append(places + endings)
            branches, read = self._branch(trunk, asked, "labels")

            def result() -> dict[str, float]:
                totals = np.full(len(labels), -np.inf)
                for (number, length), values in zip(owners, read(), strict=True):
                    ends, *after_stop = values[length:]
                    ways = ends[1:] + [ends[0] + end for end in after_stop[0]] if after_stop else ends
                    whole = sum(value for (value,) in values[:length]) + np.logaddexp.reduce(ways)
                    totals[number] = np.logaddexp(totals[number], whole)
                shares = np.exp(totals - np.logaddexp.reduce(totals))
                return {labels[at]: float(shares[at]) for at in np.argsort(-shares, kind="stable")}

            return branches, result

        if not self._ends:
            raise InputError("This model has no end token, so labels cannot end. Use score().", "labels")
        return plan

    def relevance(self, trunk: Sequence) -> tuple[list[Sequence], Callable[[], float]]:
        """The plan of a reranker: the probability of "yes" against "no"."""
        words = [self._encode(word, "model") for word in ("yes", "no")]
        if max(map(len, words)) > 1:
            raise InputError('This model has no token for "yes" or "no". Serve a reranker.', "model")
        reading = trunk.reading = TokenReading([trunk.prompt_length - 1], [list(chain(*words))])

        def result() -> float:
            yes, no = reading.results()[0].asked
            return float(np.exp(yes - np.logaddexp(yes, no)))

        return [], result

    def _encode(self, text: str, name: str) -> list[int]:
        if tokens := self._known.get(text):
            return tokens
        tokens = self._prompts.encode_answer(text, name)
        if not tokens or max(tokens) >= self._vocab_size:
            raise InputError(f"In {name}, this model has no tokens for {text!r:.60}. Change it.", name)
        if len(self._known) > 4 * MOST_CANDIDATES:
            self._known.clear()
        if len(text) <= _LONGEST_KEPT:
            self._known[text] = tokens
        return tokens

    def _branch(
        self, trunk: Sequence, asked: list[list[list[int]]], name: str
    ) -> tuple[list[Sequence], Callable[[], list[list[list[float]]]]]:
        """Each candidate asks about some tokens at each of its places, and goes on with the first of them."""
        start, context = trunk.prompt_length, self._prompts.context
        if (longest := max(map(len, asked)) - 1) + start > context:
            raise ContextLengthError(
                f"The prompt has {start:,} tokens, one of the {name} needs {longest:,} more, and the context "
                f"holds {context:,}. Shorten either, or load the model with a larger context.",
                name,
            )
        if sum(start + len(places) for places in asked) > _MOST_HELD_TOKENS:
            raise LimitError(f"A prompt of {start:,} tokens cannot take so many {name}. Give fewer.", name)
        opening = trunk.reading = TokenReading([start - 1], [list(chain(*(each[0] for each in asked)))])
        readings = [TokenReading(range(start, start + len(each) - 1), each[1:]) for each in asked]
        branches = [
            trunk.branch([tokens[0] for tokens in places[:-1]], reading)
            for places, reading in zip(asked, readings, strict=True)
            if reading.places
        ]

        def read() -> list[list[list[float]]]:
            pairs = zip(opening.results()[0].asked, readings, strict=True)
            return [[[first], *(each.asked for each in reading.results())] for first, reading in pairs]

        return branches, read


def check_options(options: Mapping[str, Any], thinking: bool | None) -> None:
    given = [name for name, value in options.items() if value is not None and name not in PROMPT_OPTIONS]
    for name in given + ["thinking"] * bool(thinking):
        raise InputError(
            f"{name} does not apply to labels, scores or embeddings, which write no text. Leave it out.", name
        )


def prompt_reading(sequence: Sequence, top: int) -> TokenReading:
    """Of each token of the prompt but the first, and but those that stand for a picture."""
    places = [at for at, token in enumerate(sequence.tokens[1:]) if token >= 0]
    return TokenReading(places, [[sequence.tokens[at + 1]] for at in places], top)
