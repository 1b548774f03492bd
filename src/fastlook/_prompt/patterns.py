"""The regular expressions in a JSON schema, some of which go beyond what llguidance can enforce."""

import functools
import json
import math
import re
from collections.abc import Collection
from typing import Any

from fastlook._errors import InputError

_ATOM = re.compile(r"\\k<|\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_BOUNDARIES = (r"\b", r"\B")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<")
_NOT_ONLY = re.compile(r"\(\?!\^?\[(?!\^)((?:\\.|[^\]\\])+)\]\*\$\)")  # "not only these characters"
_MATCH_SECONDS = 0.25  # backtracking can take years


def is_regular(pattern: str) -> bool:
    atoms = _ATOM.findall(pattern)
    return not any(atom in _LOOKS or atom in _BOUNDARIES or _BACK_REFERENCE.match(atom) for atom in atoms)


def loosened(pattern: str) -> list[str]:
    """Regular patterns that every match of this one also matches. The first is the pattern's main part."""
    _compiled(pattern)
    atoms = _ATOM.findall(pattern)
    if any(map(_BACK_REFERENCE.match, atoms)):
        return [""]
    kept: list[str] = []
    look: list[str] = []  # the look-around that is being passed over
    opening: list[str] = []  # those that look ahead from the text's start
    depth, look_depth, has_branches = 0, 0, False
    for atom in atoms:
        if atom in _LOOKS and not look:
            look_depth = depth
        depth += (atom[0] == "(") - (atom == ")")
        has_branches |= atom == "|" and depth == 0
        if look or atom in _LOOKS:
            look.append(atom)
            if depth == look_depth:
                opening += ["".join(look)] if kept == ["^"] else []
                look = []
        elif atom not in _BOUNDARIES:
            kept.append(atom)
    found = ["".join(kept)]
    for each in () if has_branches else opening:
        if each.startswith("(?=") and is_regular(each[3:-1]):
            found.append(f"^(?:{each[3:-1]})")
        elif only := _NOT_ONLY.fullmatch(each):
            found.append(f"[^{only[1]}]")
    return found


def matches(pattern: str, text: str) -> bool:
    try:
        return bool(_compiled(pattern).search(text, timeout=_MATCH_SECONDS, concurrent=True))
    except TimeoutError:
        raise InputError(
            f"In json_schema, the pattern {pattern[:80]!r} takes too long to match. Simplify it.",
            "json_schema",
        ) from None


def matches_only(pattern: str, names: Collection[str]) -> bool:
    """Whether a key that matches the pattern must be one of these."""
    from llguidance import LLMatcher, LLTokenizer

    if not names or not is_regular(pattern):
        return False
    keys = {"properties": dict.fromkeys(names, False), "patternProperties": {pattern: {}}}
    schema = json.dumps({"type": "object", "additionalProperties": False, **keys})
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema(schema), log_level=0)
    return not matcher.is_error() and matcher.validate_tokens(list(b'{"')) < 2


def overlap(patterns: Collection[str]) -> bool:
    from llguidance import LLMatcher

    schema = json.dumps({"patternProperties": {pattern: {} for pattern in patterns}})
    return len(patterns) > 1 and bool(LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)))


@functools.lru_cache(maxsize=256)
def _compiled(pattern: str) -> Any:
    import regex  # unlike re, it knows \p{L} and can time out

    # It writes counted repeats out in full, so nested ones could take gigabytes.
    if math.prod(int(count) or 1 for count in re.findall(r"\)\{(\d{1,9})", pattern)) > 10**4 or re.search(
        r"\{\d{6}", pattern
    ):
        raise InputError(f"In json_schema, the pattern {pattern[:80]!r} repeats too often.", "json_schema")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise InputError(
            f"In json_schema, the pattern {pattern[:80]!r} is not valid: {error}.", "json_schema"
        ) from None
