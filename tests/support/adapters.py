"""Adapters with random weights, as PEFT saves and runs them."""

import peft
import torch

from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import reference_model

# Every projection of the decoder, and none of a tower, whose layers lie under an encoder or are blocks.
DECODER = r"(?!.*(vision|visual|audio|router|\.experts)).*"
DECODER += r"(layers\.\d+\..*_proj(_\w+)?|per_layer_(input_gate|projection|model_projection))"


def save_adapter(family, folder, seed=0, vocab_size=None, **settings):
    """Returns PEFT's model with it, unmerged."""
    model = reference_model.__wrapped__(tiny_checkpoint(family))
    torch.manual_seed(seed)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": DECODER} | settings)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    return model
