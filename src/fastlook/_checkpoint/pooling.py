"""The settings with which sentence-transformers makes a checkpoint's embeddings."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from fastlook._errors import InputError

MODULES, POOLING, PROMPTS = "modules.json", "1_Pooling/config.json", "config_sentence_transformers.json"
POOLING_FILES = MODULES, POOLING, PROMPTS
_MODES = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}
_MODES |= {"weightedmean": "weighted", "weightedmean_tokens": "weighted"}


class Pooling(NamedTuple):
    mode: str = "last"  # or "mean", or "weighted" by position
    normalizes: bool = True
    instruction: str | None = None  # the default one


def read_pooling(saved: Mapping[str, str], name: str) -> Pooling | None:
    """From the texts of those of `POOLING_FILES` that exist. A fault in them stops only embeddings."""
    if POOLING not in saved:
        return None
    try:
        config, prompts = json.loads(saved[POOLING]), json.loads(saved.get(PROMPTS, "{}"))
        modules = {each["type"].rpartition(".")[2] for each in json.loads(saved.get(MODULES, "[]"))}
        flags = [
            key.removeprefix("pooling_mode_") for key, on in config.items() if on is True and "mode" in key
        ]
        modes = config.get("pooling_mode") or flags
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        instruction = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"The sentence-transformers settings of {name} are damaged ({error!r}). Download them again.",
            "model",
        ) from None
    refused = [f"a {kind} module" for kind in modules - {"Transformer", "Pooling", "Normalize"}]
    refused += [f"pooling by {mode or 'nothing'}"] * (mode not in _MODES)
    refused += ["include_prompt=false"] * (mode != "lasttoken" and config.get("include_prompt") is False)
    if refused:
        raise InputError(
            f"{name} embeds with {refused[0]}, and fastlook pools the last token or a mean, with no further "
            "module. Use sentence-transformers for this model.",
            "model",
        )
    return Pooling(_MODES[mode], "Normalize" in modules or not modules, instruction)
