"""Decides how a request's reply is constrained, and how its tokens become text."""

import warnings
from dataclasses import dataclass
from itertools import chain

from fastlook._engine.cycles import CycleDetector
from fastlook._engine.settings import Settings
from fastlook._errors import FastlookWarning, InputError
from fastlook._prompt.builder import PromptBuilder
from fastlook._prompt.detokenizer import TextStream, Vocabulary
from fastlook._prompt.grammar import FormatGrammar, Grammar, Grammars
from fastlook._prompt.thinking import CALL_TAGS, Phase, Splitter, Thinking
from fastlook._prompt.thinking_grammar import ThinkingGrammar

_TAIL_TOKENS = 32  # hold any marker that ends a prompt
_CALL_MARKERS = (*chain(*CALL_TAGS), '<|"|>')


@dataclass(frozen=True)
class Reply:
    text: TextStream
    grammar: Grammar | None  # None when nothing is constrained, since a mask costs time on every token
    answer_format: FormatGrammar | None
    end_tokens: frozenset[int]
    cycles: CycleDetector | None
    may_call: bool  # whether it has tools, and no format


def plan_reply(
    prompt_ids: list[int],
    settings: Settings,
    prompts: PromptBuilder,
    grammars: Grammars,
    vocabulary: Vocabulary,
    end_tokens: frozenset[int],
) -> Reply:
    thinking, limit = prompts.thinking, settings.max_thinking_tokens
    prefilled = settings.raw or settings.continue_final_message
    phase = Phase.ANSWER
    if _splits(thinking, settings):
        tail = _last_turn(prompt_ids, end_tokens) if prefilled else prompt_ids[-_TAIL_TOKENS:]
        phase = thinking.phase_after(vocabulary.spelled(tail), prefilled=prefilled)

    grammar: Grammar | None = None
    lead = held = None
    if settings.formats:
        wants_thoughts = limit != 0 and (settings.thinking or (settings.thinking is None and limit))
        if phase is Phase.OPENING and not wants_thoughts:
            phase = Phase.ANSWER
        # A tokenizer joins a space to the word after it, so a format that forbade it would pick poor words.
        lead = "" if prefilled or phase is not Phase.ANSWER else prompts.answer_lead
        is_open = phase is not Phase.THINKING and not vocabulary.spelled(prompt_ids[-1:])[-1:].isspace()
        grammar = held = grammars.compile(**settings.formats, lead=lead, may_lead=is_open and not lead)
        lead = held.lead
    # A format that has ended allows nothing more, whatever ignore_eos says.
    ends = frozenset() if settings.ignore_eos and not grammar else end_tokens
    if phase is not Phase.ANSWER and (grammar or limit is not None):
        barred = [token for token in end_tokens if token < vocabulary.size]
        grammar = ThinkingGrammar(thinking, phase, vocabulary, barred, limit, grammar)

    text = TextStream(
        vocabulary,
        settings.stop,
        skip_special_tokens=settings.skip_special_tokens,
        kept_tokens=vocabulary.special_ids(_CALL_MARKERS) if settings.has_tools else (),
        lead="" if lead is None and settings.continue_final_message else lead,
        splitter=None if phase is Phase.ANSWER else Splitter(thinking, phase),
    )
    cycles = CycleDetector(vocabulary.spelled) if settings.stop_on_repeat else None
    return Reply(text, grammar, held, ends, cycles, settings.has_tools and not settings.formats)


def _splits(thinking: Thinking, settings: Settings) -> bool:
    if settings.thinking and not thinking.is_possible:
        raise InputError(
            "This model does not think: neither its chat template nor its tokenizer has a place for "
            "thoughts. Leave thinking out, or load a model that was trained to think.",
            "thinking",
        )
    if settings.thinking and not thinking.in_template and not settings.raw:
        warnings.warn(
            "This model's chat template cannot turn thinking on, so thinking=True only sets apart "
            "the thoughts that it writes unasked.",
            FastlookWarning,
            stacklevel=2,
        )
    if settings.thinking is None and settings.max_thinking_tokens is None:
        return thinking.splits_by_default and not settings.raw
    return thinking.is_possible


def _last_turn(token_ids: list[int], end_tokens: frozenset[int]) -> list[int]:
    start = next((at for at in range(len(token_ids), 0, -1) if token_ids[at - 1] in end_tokens), 0)
    return token_ids[start:]
