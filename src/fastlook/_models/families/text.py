"""Language models with no vision tower: Llama, Mistral, Qwen2 and Qwen3."""

from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._models.family import Family
from fastlook._models.text_models import read_decoder


def family(checkpoint: Checkpoint) -> Family:
    return Family(read_decoder(checkpoint), None, body_prefixes=("model", ""))
