"""The `hqq` package's `HFGenerator`, on fastlook. docs/migrating.md lists the differences."""

import sys
from collections.abc import Iterator
from typing import Any, Literal, Self

import torch

from fastlook._dropin.from_transformers import describe, from_transformers
from fastlook._engine.model import Images, PromptInput
from fastlook._engine.options import Options
from fastlook._engine.settings import read_settings, whole_number
from fastlook._errors import InputError
from fastlook._media.reader import read_image
from fastlook._models.registry import family_of

__all__ = ["HFGenerator"]


class HFGenerator:
    """`compile` is checked and otherwise needless: on a GPU, steps always replay from CUDA graphs."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_new_tokens: int = 1000,
        cache_size: int | None = None,
        do_sample: bool = False,
        temperature: float = 0.6,
        top_k: int | None = 5,
        compile: Literal["partial", "full"] | None = None,
    ) -> None:
        if compile not in (None, "partial", "full"):
            raise InputError(f'compile must be None, "partial" or "full", not {compile!r}.', "compile")
        self.model, self.tokenizer = model, tokenizer
        self.max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 1)
        # All are stated, since the original ignores the model's generation config.
        self._options = Options(
            temperature=temperature if do_sample else 0.0,
            top_k=(top_k or 0) if do_sample else 0,
            top_p=1.0,
            min_p=0.0,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            min_tokens=0,
        )
        config = family_of(describe(model, tokenizer)).decoder
        read_settings(self._options, {}, config.vocab_size)
        if cache_size is not None:
            cache_size = min(whole_number("cache_size", cache_size, 1), config.max_positions)
        self._engine = from_transformers(model, tokenizer, context=cache_size)

    def warmup(self) -> Self:
        """Takes the first steps, which record their graphs, out of the first answer's time."""
        self._engine.generate("Hi", raw=True, max_tokens=4, ignore_eos=True)
        return self

    def generate(
        self,
        prompt: PromptInput,
        use_chat_template: bool = True,
        verbose: bool = True,
        print_tokens: bool = False,
        *,
        images: Images = None,
    ) -> dict[str, Any]:
        """`output_text`, and `output_tokens` (with no end token) and `input_tokens` as tensors on the CPU."""
        engine, raw = self._engine, not use_chat_template
        # Read here, since the prompt is built twice and a file can be read only once.
        pictures = [read_image(source) for source in _each(images)]
        options: Options = {**self._options, "max_tokens": self.max_new_tokens, "raw": raw}
        with engine.stream(prompt, pictures, **options) as stream:
            for piece in stream:
                if print_tokens:
                    print(piece, end="", flush=True)
        answer = stream.answer
        assert answer
        tokens = answer.token_ids[:-1] if answer.finish_reason == "stop" else answer.token_ids
        if verbose and not print_tokens:
            print(f"{len(tokens)} tokens, {answer.timings.decode_tok_s:.1f} tok/s", file=sys.stderr)
        prompt_tokens = engine._prompts.build(prompt, pictures, raw=raw).token_ids
        return {
            "output_text": answer.text,
            "output_tokens": torch.tensor(tokens, dtype=torch.int32),
            "input_tokens": torch.tensor(prompt_tokens, dtype=torch.int32),
        }

    def generate_(
        self,
        prompt: PromptInput,
        use_chat_template: bool = True,
        verbose: bool = False,
        print_tokens: bool = False,
        *,
        images: Images = None,
    ) -> dict[str, Any]:
        """`generate` without `input_tokens`."""
        result = self.generate(prompt, use_chat_template, verbose, print_tokens, images=images)
        del result["input_tokens"]
        return result


def _each(images: Any) -> list[Any]:
    is_many = isinstance(images, list | tuple | Iterator) and not hasattr(images, "read")
    return [] if images is None else list(images) if is_many else [images]
