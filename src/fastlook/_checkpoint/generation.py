"""When a checkpoint stops, and how it samples."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Many checkpoints end a turn with one of these and leave it out of their configs.
_END_OF_TURN = ("<end_of_utterance>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")
# What transformers assumes for a checkpoint that samples and does not say how.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}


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
    """The `Options` that transformers' `generate` would apply, given a generation config."""
    stated = {key: value for key, value in generation.items() if value is not None}
    defaults: dict[str, Any] = {"temperature": 0.0}
    if stated.get("do_sample"):
        defaults = {key: stated.get(key, value) for key, value in _SAMPLING.items()}
    if stated.get("repetition_penalty", 1) != 1:
        defaults["repetition_penalty"] = stated["repetition_penalty"]
    return defaults


def generation_config(eos_token_ids: Collection[int], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A generation config from which the functions above give these values back."""
    config = {"eos_token_id": sorted(eos_token_ids), **defaults}
    if defaults.get("temperature"):
        return {**config, "do_sample": True}
    return {key: value for key, value in config.items() if key not in _SAMPLING}
