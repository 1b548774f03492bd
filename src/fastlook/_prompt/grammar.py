"""Answers held to a JSON schema, a regex or a list of choices, through llguidance."""

import json
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastlook._errors import GenerationError, InputError
from fastlook._limits import Limits
from fastlook._prompt.formats import source_of
from fastlook._prompt.schemas import MOST_OPTIONAL_KEYS, Loosened, standard

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    from fastlook._checkpoint.checkpoint import Checkpoint
    from fastlook._prompt.validation import Validator

_CACHED_GRAMMARS = 64
_CACHED_SECONDS = 4.0  # of compiling, which is the only sign of how much memory a grammar holds
_SOURCE_BYTES_PER_STACK_MIB = 1024  # the deepest schemas found need a fifth of that stack
_STACK_SIZE_LOCK = threading.Lock()
# At most one space after a comma or a colon, and none elsewhere: a model cannot pad until its limit.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Pydantic writes tagged unions as oneOf, which llguidance takes only as anyOf.
_JSON_DEFAULTS: Any = {"coerce_one_of": True}


class DeadEndError(GenerationError, InputError):
    """A format that fails only once the answer has begun. Still bad input, so clients must not retry."""


class Grammar(ABC):
    """One reply's progress through its constraint. This is all that the engine knows of it."""

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether nothing but the end may follow."""

    @property
    def binds(self) -> bool:
        """False once no later token can be forbidden."""
        return True

    @abstractmethod
    def fill_mask(self, row: NDArray[np.int32]) -> None:
        """Sets bit `t % 32` of `row[t // 32]` for each token `t` that may come next. `row` is contiguous."""

    @abstractmethod
    def accept(self, token_id: int) -> None: ...

    @abstractmethod
    def allowed_prefix(self, token_ids: list[int]) -> int:
        """How many of these tokens could come next, one after another."""

    @abstractmethod
    def copy(self) -> "Grammar": ...

    def after(self, token_ids: list[int]) -> "Grammar":
        """Where the reply would stand if it went on with these tokens."""
        later = self.copy() if token_ids else self
        for token_id in token_ids:
            later.accept(token_id)
        return later


class FormatGrammar(Grammar):
    """`lead` is the whitespace that may come before the format, and is no part of the answer."""

    def __init__(self, matcher: "LLMatcher", param: str, lead: str, validator: "Validator | None") -> None:
        self.lead = lead
        self._validator = validator
        self._matcher = matcher
        self._param = param

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def fill_mask(self, row: NDArray[np.int32]) -> None:
        self._matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        self._check()

    def accept(self, token_id: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)
            self._check()

    def allowed_prefix(self, token_ids: list[int]) -> int:
        return self._matcher.validate_tokens(token_ids)

    def copy(self) -> "FormatGrammar":
        return FormatGrammar(self._matcher.deep_copy(), self._param, self.lead, self._validator)

    def check_finished(self, text: str) -> None:
        if self._validator and (fault := self._validator.fault(text)):
            raise DeadEndError(
                f"The answer breaks a rule of json_schema that can only be checked at its end: {fault}. "
                f"State the rule in the prompt, or take it out. The answer was: {text:.2000}",
                self._param,
            )

    def _check(self) -> None:
        if self._matcher.is_error():
            raise DeadEndError(
                f"The answer could not be held to its format ({_reason(self._matcher)}). "
                f"Simplify {self._param}, or mend the part of it that no text can match.",
                self._param,
            )


class Grammars:
    """Compiles and caches one model's grammars. Thread-safe."""

    def __init__(self, checkpoint: "Checkpoint", vocab_size: int, limits: Limits) -> None:
        self._backend = checkpoint.tokenizer.backend_tokenizer
        self._eos_token_ids = sorted(i for i in checkpoint.eos_token_ids if i < vocab_size)
        self._vocab_size = vocab_size
        self._limits = limits
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._cache: OrderedDict[tuple[object, ...], tuple[FormatGrammar, float]] = OrderedDict()

    def compile(
        self,
        json_schema: object = None,
        regex: object = None,
        choices: object = None,
        *,
        lead: str = "",
        may_lead: bool = False,
    ) -> FormatGrammar:
        """A fresh grammar for the one format given. It begins with `lead`, or with a space if `may_lead`."""
        formats = {"json_schema": json_schema, "regex": regex, "choices": choices}
        param, *others = [param for param, value in formats.items() if value is not None]
        if others:
            raise InputError(f"Give only one of {' and '.join([param, *others])}.", others[0])
        source = source_of(param, formats[param], self._limits)

        key = param, source, lead, may_lead
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key][0].copy()
        build = partial(_new_grammar, self._shared_tokenizer(), *key)
        start = time.perf_counter()
        grammar = _on_deep_stack(build, (16 + len(source) // _SOURCE_BYTES_PER_STACK_MIB) * 2**20)
        with self._lock:
            self._remember(key, grammar, time.perf_counter() - start)
            return grammar.copy()

    def _remember(self, key: tuple[object, ...], grammar: FormatGrammar, seconds: float) -> None:
        kept = self._cache
        kept[key] = grammar, seconds
        while len(kept) > _CACHED_GRAMMARS or (
            len(kept) > 1 and sum(cost for _, cost in kept.values()) > _CACHED_SECONDS
        ):
            kept.popitem(last=False)

    def _shared_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._tokenizer is None:
                description = json.loads(self._backend.to_str()) | {"padding": None, "truncation": None}
                _drop_tokens_from(self._vocab_size, description)
                _disguise_control_tokens(description)
                self._tokenizer = LLTokenizer(
                    json.dumps(description), n_vocab=self._vocab_size, eos_token=self._eos_token_ids or None
                )
            return self._tokenizer


def _new_grammar(
    tokenizer: "LLTokenizer", param: str, source: str, lead: str, may_lead: bool
) -> FormatGrammar:
    from llguidance import LLMatcher

    validator, limits = None, None
    try:
        if param == "json_schema":
            source, limits, validator = _enforceable(source)
            alone = LLMatcher.grammar_from_json_schema(source, _JSON_DEFAULTS, _JSON_LAYOUT)
        elif param == "regex":
            alone = LLMatcher.grammar_from_regex(source)
        else:
            alone = json.dumps({"grammars": [{"lark_grammar": f"start: CHOICE\nCHOICE: {source}"}]})
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{param} cannot be used: {error}", param) from None

    def matcher(start: str) -> "LLMatcher":
        grammar = alone
        if start:
            body = json.loads(alone)["grammars"][0] | {"name": "body"}
            grammar = json.dumps({"grammars": [{"lark_grammar": f"start: {start} @body"}, body]})
        compiled = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        trial = compiled.deep_copy()
        trial.compute_bitmask()  # a grammar that nothing satisfies fails only here
        if trial.is_error():
            raise InputError(f"{param} cannot be used: {_reason(trial)}", param)
        return compiled

    if not may_lead:
        return FormatGrammar(matcher(json.dumps(lead) if lead else ""), param, lead, validator)
    if param != "json_schema" and (bare := matcher("")).validate_tokens(tokenizer.greedy_tokenize(" ")):
        return FormatGrammar(bare, param, "", None)  # a first space is the format's own
    return FormatGrammar(matcher('" "?'), param, " ", validator)


def _enforceable(source: str) -> tuple[str, "LLParserLimits", "Validator | None"]:
    """A schema for llguidance, the room that its parser needs, and what checks the rest of the given one."""
    from llguidance import LLParserLimits

    schema = standard(json.loads(source))
    loosened = Loosened(schema)
    # The parser follows every optional key that may come next, and gives up in mid-answer past its limits.
    usual, keys = LLParserLimits(), min(loosened.optional_keys, MOST_OPTIONAL_KEYS)
    limits = LLParserLimits(
        max_items_in_row=usual.max_items_in_row + 16 * keys,
        step_max_items=usual.step_max_items + 128 * keys,
        step_lexer_fuel=usual.step_lexer_fuel + 1024 * keys,
    )
    validator = None
    if loosened.needs_check:
        from fastlook._prompt.validation import Validator  # jsonschema is slow to import

        validator = Validator(schema)
    return json.dumps(loosened.schema, ensure_ascii=False), limits, validator


def _drop_tokens_from(vocab_size: int, description: dict[str, Any]) -> None:
    """Added tokens may lie beyond the model's logits, as the original LLaVA's image token does."""
    description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < vocab_size]


def _disguise_control_tokens(description: dict[str, Any]) -> None:
    """llguidance tokenizes the text that a format forces, and then refuses a control token in it."""
    model, names = description["model"], set()
    for token in description["added_tokens"]:
        name = token["content"]
        if model["type"] == "BPE" and (token["special"] or (name[0], name[-1]) == ("<", ">")):
            token["content"] = f"<\0{name}>"
            if name in model["vocab"]:
                model["vocab"][token["content"]] = model["vocab"].pop(name)
                names.add(name)
    if names:
        model["merges"] = [pair for pair in model["merges"] if names.isdisjoint((*pair, "".join(pair)))]


def _on_deep_stack(work: Callable[[], FormatGrammar], stack_bytes: int) -> FormatGrammar:
    """llguidance recurses through a schema's references, and an overflow would end the process."""
    with ThreadPoolExecutor(1, "fastlook-grammar") as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(stack_bytes)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _reason(matcher: "LLMatcher") -> str:
    """llguidance's message on one line, less its dump of the parser's state."""
    return " ".join(matcher.get_error().split("<state>")[0].split())[:400]
