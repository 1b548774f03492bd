"""Text to token ids, with the control tokens in users' text kept as text.

A control token in a user's text gets a break after its first character, so that the tokenizer does
not match it. The tokenizer's normalizer, which runs after that matching, takes the break out again.
The prompt is therefore tokenized in one piece, exactly as transformers does it.
"""

import re
from collections.abc import Collection, Iterable
from itertools import accumulate, groupby, pairwise
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

_BREAK = "\ufdd0\ufdef\ufdd0"  # noncharacters, which Unicode sets aside for a program's own use
_LONGEST_TOKEN = 256  # characters
_SLICE = 2**14  # characters that are searched or tokenized while other threads wait: some milliseconds
_TOKENS_PER_CUT = 64  # more than cutting a text in two adds to its tokens
_MARKUP = re.compile(r"[<>\[\]|]")
_HTML = re.compile(  # Gemma's tokenizer adds these, and its models read pages and tables in them
    r"</?(table|caption|t(head|body|foot|[rhd])|h[1-6]|blockquote|strong|em|[abisu]|su[bp]|code"
    r"|html|body|img|span|ul|li|div|iframe|footer)>"
)


class TextEncoder:
    """Thread-safe. `reserved_ids` are tokens that no message may hold, even if not marked special."""

    def __init__(self, tokenizer: Any, reserved_ids: Collection[int], markers: Collection[str] = ()) -> None:
        """`markers` are texts that stand for something in a prompt, though they are not tokens."""
        backend: Tokenizer = tokenizer.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        special = {token.content for i, token in added.items() if token.special or i in reserved_ids}
        special |= set(markers)
        # Added words and runs of spaces are ordinary vocabulary; markup such as <tool_call> is not.
        markup = filter(_MARKUP.search, (token.content for token in added.values()))
        control = special | {
            text for text in markup if text == tokenizer.bos_token or not _HTML.fullmatch(text)
        }
        self._special, self._control = _Breaker(special), _Breaker(control)
        self._exact = _View(backend, breakable=())
        self._breakable = _View(backend, breakable=control)

        bare = self._exact.encode("a")
        framed = self._exact.tokenizer.encode("a").ids
        self._start_ids = framed[: framed.index(bare[0])] if bare else []
        self.end_ids = framed[len(self._start_ids) + len(bare) :]  # which an embedding model's pools
        self._bos_id = tokenizer.bos_token_id

    def protect(self, text: str, *, from_model: bool = False) -> str:
        """`text` in a form that stays text. A model's earlier answer keeps the markup that it can write."""
        return (self._special if from_model else self._control).apply(text)

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        """`add_start` puts the tokenizer's BOS first, unless the text already begins with it."""
        ids = (self._breakable if _BREAK in text else self._exact).encode(text)
        return self._start_ids + ids if add_start and ids[:1] != [self._bos_id] else ids

    def encode_inside(self, text: str) -> list[int]:
        """The tokens of a text in the middle of a reply, where no tokenizer puts a space first."""
        return self.encode("\0" + text, add_start=False)[len(self._exact.encode("\0")) :]

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Reads no more of a huge text than it takes to tell. Texts near the limit give False."""
        if len(text) <= max(4 * tokens, _SLICE):
            return False
        if len(text) > _LONGEST_TOKEN * tokens:
            return True
        slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
        counts = (len(self._breakable.encode(each)) - _TOKENS_PER_CUT for each in slices)
        return any(total > tokens for total in accumulate(counts))


class _Breaker:
    def __init__(self, tokens: Iterable[str]) -> None:
        tokens = sorted(token for token in tokens if len(token) > 1)
        starts = [
            f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})"
            for first, group in groupby(tokens, key=lambda token: token[0])
        ]
        self._starts = re.compile("|".join(starts) or "(?!)")
        self._prefixes = {token[:end] for token in tokens for end in range(1, len(token))}
        self._longest = max(map(len, tokens), default=0)

    def apply(self, text: str) -> str:
        cuts = [0]
        for start in range(0, len(text), _SLICE):
            found = self._starts.finditer(text, start, start + _SLICE + self._longest)
            cuts += [match.end() for match in found if match.start() < start + _SLICE]
        text = _BREAK.join(text[start:end] for start, end in pairwise([*cuts, len(text)]))
        # The next part could finish a token that this one begins, and templates may trim the space between.
        end = len(text.rstrip())
        for start in range(end - 1, max(end - self._longest, -1), -1):
            if text[start:end] in self._prefixes:
                return f"{text[: start + 1]}{_BREAK}{text[start + 1 :]}"
        return text


class _View:
    """A tokenizer that shares the backend's vocabulary, but not its padding or truncation."""

    def __init__(self, backend: Tokenizer, breakable: Collection[str]) -> None:
        self.tokenizer = Tokenizer(backend.model)
        steps = [normalizers.Replace(_BREAK, "")] if breakable else []
        steps += [backend.normalizer] if backend.normalizer is not None else []
        if steps:
            self.tokenizer.normalizer = normalizers.Sequence(steps)
        if backend.pre_tokenizer is not None:
            self.tokenizer.pre_tokenizer = backend.pre_tokenizer
        if backend.post_processor is not None:
            self.tokenizer.post_processor = backend.post_processor
        added = sorted(backend.get_added_tokens_decoder().items())
        self.tokenizer.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized and token.content not in breakable,
                )
                for _, token in added
            ]
        )
        own_ids = {self.tokenizer.token_to_id(token.content): true_id for true_id, token in added}
        self._true_ids = {own: true_id for own, true_id in own_ids.items() if own != true_id}

    def encode(self, text: str) -> list[int]:
        if len(text) < _SLICE:
            ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        else:  # only the batch calls release the GIL
            ids = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [self._true_ids.get(i, i) for i in ids] if self._true_ids else ids
