"""When a checkpoint stops, and how it samples."""

import operator
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from fastlook._checkpoint.metadata import warn_of_ignored
from fastlook._errors import LoadError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Many checkpoints end a turn with one of these and leave it out of their configs.
_END_OF_TURN = (
    *("<end_of_utterance>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<turn|>"),
    "<|tool_response>",  # with which Gemma 4 waits for its calls' results
)
# What transformers assumes for a checkpoint that samples and does not say how.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_RENAMED = {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
_OFF_AT_ZERO = {"min_new_tokens": "min_tokens", "no_repeat_ngram_size": "no_repeat_ngram_size"}
# These change an answer and are not followed, unless they have the value here, which does nothing.
_IGNORED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "penalty_alpha", "token_healing", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "force_words_ids")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("constraints", "dola_layers", "max_time", "watermarking_config")),
}
_IGNORED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def end_tokens(
    configs: Collection[Mapping[str, Any]], tokenizer: "PreTrainedTokenizerFast", template: str | None
) -> frozenset[int]:
    """Every end token of the configs and the tokenizer, and the one with which the template ends a turn."""
    found = [tokenizer.eos_token_id]
    for config in configs:
        ids = config.get("eos_token_id")
        found += ids if isinstance(ids, list) else [ids]
    added = tokenizer.get_added_vocab()
    found += [added.get(token) for token in _END_OF_TURN if token in (template or "")]
    return frozenset(token for token in found if isinstance(token, int) and token >= 0)


def sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The `Options` and `suppress_tokens` that transformers' `generate` would apply. Warns of the rest."""
    stated = {key: value for key, value in generation.items() if value not in (None, [], {})}
    defaults: dict[str, Any] = {"temperature": 0.0}
    if stated.get("do_sample"):
        defaults = {key: stated.get(key, value) for key, value in _SAMPLING.items()}
    if stated.get("repetition_penalty", 1) != 1:
        defaults["repetition_penalty"] = stated["repetition_penalty"]
    defaults |= {option: stated[key] for key, option in _RENAMED.items() if key in stated}
    defaults |= {option: stated[key] for key, option in _OFF_AT_ZERO.items() if stated.get(key)}
    if suppressed := _take_suppressed(stated):
        defaults["suppress_tokens"] = suppressed
    neutral = _IGNORED | (_IGNORED_IN_SAMPLING if stated.get("do_sample") else {})
    ignored = {key: value for key, value in stated.items() if value != neutral.get(key, value)}
    warn_of_ignored("This model's generation config", ignored)
    return defaults


def _take_suppressed(stated: dict[str, Any]) -> list[int]:
    """A bad word of one token is a suppressed token, unless it ends the answer. Longer ones stay."""
    try:
        words, ends = stated.pop("bad_words_ids", []), stated.get("eos_token_id")
        if longer := [word for word in words if len(word) > 1]:
            stated["bad_words_ids"] = longer
        single = {word[0] for word in words if len(word) == 1} - {
            *(ends if isinstance(ends, list) else [ends])
        }
        return sorted(map(operator.index, single.union(stated.get("suppress_tokens", ()))))
    except TypeError as error:
        raise LoadError(
            "In this model's generation config, suppress_tokens must be a list of token ids, and "
            "bad_words_ids a list of such lists."
        ) from error


def generation_config(eos_token_ids: Collection[int], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A generation config from which the functions above give these values back."""
    keys = {option: key for key, option in (_RENAMED | _OFF_AT_ZERO).items()}
    config = {keys.get(option, option): value for option, value in defaults.items()}
    config["eos_token_id"] = sorted(eos_token_ids)
    if defaults.get("temperature"):
        return {**config, "do_sample": True}
    return {key: value for key, value in config.items() if key not in _SAMPLING}
